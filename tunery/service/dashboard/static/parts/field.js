import { html, useId } from "../lib/ui.js";

/** A labelled input or, with `options` of `[value, title]`, a select. Its problem stands below it. */
export function Field({ label, hint, problem, options, value, onChange, type, ...rest }) {
  const id = useId();
  const shown = { id, "aria-invalid": !!problem, "aria-describedby": `${id}-notes`, ...rest };
  const chosen = ({ files }) => (rest.multiple ? [...files] : files[0]);
  const changed = ({ target }) =>
    onChange(
      type === "file" ? chosen(target) : type === "checkbox" ? target.checked : target.value,
    );
  const held = { checkbox: { checked: !!value }, file: {} }[type] ?? { value: value ?? "" };
  const control = options
    ? html`<select ...${shown} ...${held} onChange=${changed}>
        ${options.map(([value, title = value]) => html`<option value=${value}>${title}</option>`)}
      </select>`
    : html`<input type=${type} spellcheck=${false} autocapitalize="off" ...${shown} ...${held}
      onInput=${changed} />`;
  const name = html`<label for=${id}>${label}</label>`;
  return html`<div class="field ${type === "checkbox" ? "check" : ""}">
    ${type === "checkbox" ? [control, name] : [name, control]}
    <div id="${id}-notes">
      ${problem && html`<small class="problem">${problem}</small>`}
      ${hint && html`<small>${hint}</small>`}
    </div>
  </div>`;
}

const asSentence = (text) =>
  text
    .replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1))
    .replace(/[^.?]$/, "$&.");

/**
 * The causes of a refusal, each once, by the first part of their field. `rest` has those of no known
 * one, and `aliases` gives the known field for another.
 */
export function problemsOf(error, known, aliases = {}) {
  const placed = Map.groupBy(
    error ? (error.problems ?? [{ cause: error.message }]) : [],
    (each) => {
      const isIn = (name) => `${each.field}.`.startsWith(`${name}.`);
      return known.find(isIn) ?? aliases[Object.keys(aliases).find(isIn)] ?? "rest";
    },
  );
  const text = (own) => [...new Set(own.map(({ cause }) => asSentence(cause)))].join("\n");
  return Object.fromEntries([...placed].map(([name, own]) => [name, text(own)]));
}

/** A number where the text plainly is one. Anything else goes as typed, for the server to judge. */
export function typedNumber(text = "") {
  const isPlain = /^-?(0|[1-9]\d{0,14})(\.\d+)?$/.test(text.trim());
  return isPlain ? Number(text) : text.trim() || undefined;
}
