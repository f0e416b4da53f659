import { html } from "../lib/ui.js";
import { Field } from "../parts/field.js";

// With no device to say what it is, a target has to name an architecture.
const KINDS = [
  ["cpu", "CPU", "cpu"],
  ["cuda", "NVIDIA GPU", "cuda:sm_90"],
  ["rocm", "AMD GPU", "rocm:gfx942"],
  ["hexagon", "Hexagon", "qcom/hexagon-v68"],
];

export function targetsOf(fleet) {
  const emulates = fleet?.workers.some((worker) => worker.online && worker.emulates_hexagon);
  return KINDS.map(([kind, title, assumed]) => {
    const ready = fleet?.devices.filter((d) => d.kind === kind && d.state === "ready") ?? [];
    const models = [...new Set(ready.map(({ model }) => model))].join(", ");
    const emulated = kind === "hexagon" && emulates;
    return {
      kind,
      title,
      target: ready.length ? kind : assumed,
      ready: ready.length,
      models,
      emulated,
    };
  });
}

function availability({ ready, models, emulated }) {
  if (ready) return [html`<span class="chip good">${ready} ready</span>`, models];
  if (emulated) return [html`<span class="chip emulated">emulated</span>`, "qemu counts packets"];
  return [
    html`<span class="chip unmeasured">no device</span>`,
    "waits for one, unless trials is 0",
  ];
}

export function TargetChoice({ targets, values, problem, change }) {
  const choice = (kind, title, chip, remark) =>
    html`<label class="choice">
      <input type="radio" name="target" checked=${values.kind === kind}
        onChange=${() => change("kind", kind)} />
      <span>${title} ${chip}<small>${remark}</small></span>
    </label>`;
  return html`<div class="fields few" role="radiogroup" aria-label="Target">
      ${targets.map((each) => {
        const [chip, remark] = availability(each);
        return choice(each.kind, each.title, chip, `${each.target}: ${remark}`);
      })}
      ${choice("other", "Another", null, "a TVM tag, a short form, or target JSON")}
    </div>
    ${
      values.kind === "other"
        ? html`<${Field} label="Its name or JSON" placeholder="cuda:sm_80" value=${values.target}
          problem=${problem} onChange=${(value) => change("target", value)} />`
        : problem && html`<small class="problem">${problem}</small>`
    }`;
}
