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
    <small id="${id}-notes" class=${problem ? "problem" : ""}>${problem ?? hint}</small>
  </div>`;
}

/** The causes of a refusal, by the first part of their field. `rest` has those of no known one. */
export function problemsOf(error, known) {
  const placed = { rest: undefined };
  for (const { field, cause } of error ? (error.problems ?? [{ cause: error.message }]) : []) {
    const name = known.find((name) => `${field}.`.startsWith(`${name}.`));
    const text = name || !field ? cause : `${field}: ${cause}`;
    placed[name ?? "rest"] = [placed[name ?? "rest"], text].filter(Boolean).join("\n");
  }
  return placed;
}

/** A number where the text plainly is one. Anything else goes as typed, for the server to judge. */
export function typedNumber(text = "") {
  const isPlain = /^-?(0|[1-9]\d{0,14})(\.\d+)?$/.test(text.trim());
  return isPlain ? Number(text) : text.trim() || undefined;
}
