// An operator's fields, from its JSON Schema.
import { html } from "../lib/ui.js";
import { Field, typedNumber } from "../parts/field.js";

const forms = (schema) => schema.anyOf ?? [schema];
const choicesOf = (schema) => forms(schema).find((form) => form.enum)?.enum;
const takes = (schema, type) => forms(schema).some((form) => form.type === type);

/** `[name, schema]`: first those that must be given, and last the switches. */
export function fieldsOf({ schema: { properties, required } }) {
  const rank = ([name, schema]) => (required.includes(name) ? 0 : takes(schema, "boolean") ? 2 : 1);
  return Object.entries(properties)
    .filter(([name]) => name !== "op")
    .sort((a, b) => rank(a) - rank(b));
}

const asTyped = (value) => (typeof value === "boolean" ? value : [value ?? []].flat().join(", "));

export const typedValues = (workload) =>
  Object.fromEntries(Object.entries(workload).map(([name, value]) => [name, asTyped(value)]));

function valueOf(typed, schema) {
  if (typeof typed === "boolean") return typed;
  if (!takes(schema, "array")) return typedNumber(typed);
  const items = typed.split(/[,x×]/).map((item) => typedNumber(item));
  if (!items.every((item) => typeof item === "number")) return typed.trim() || undefined;
  return items.length === 1 && takes(schema, "integer") ? items[0] : items;
}

export function workloadOf(operator, values) {
  const workload = { op: operator.op };
  for (const [name, schema] of fieldsOf(operator)) {
    const value = valueOf(values[name] ?? "", schema);
    if (value !== schema.default) workload[name] = value;
  }
  return workload;
}

// Hints and errors call a size by its letter.
const labelOf = (name, { title }) => (name.length === 1 ? `${title} (${name})` : title);

export const OperatorFields = ({ operator, values, problems, change }) =>
  html`<div class="fields">
    ${fieldsOf(operator).map(([name, schema]) => {
      const choices = choicesOf(schema)?.map((choice) => [String(choice)]);
      const isSwitch = takes(schema, "boolean");
      const isRequired = operator.schema.required.includes(name);
      return html`<${Field} key="${operator.op} ${name}" label=${labelOf(name, schema)} hint=${schema.description}
        type=${isSwitch ? "checkbox" : undefined}
        options=${choices && schema.default === null ? [["", "default"], ...choices] : choices}
        value=${values[name] ?? (choices || isSwitch ? asTyped(schema.default) : "")}
        placeholder=${choices || isSwitch ? null : isRequired ? `such as ${asTyped(operator.example[name])}` : asTyped(schema.default)}
        aria-required=${isRequired || null}
        problem=${problems[`workload.${name}`]} onChange=${(value) => change(name, value)} />`;
    })}
  </div>`;
