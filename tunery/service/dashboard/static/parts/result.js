// Every speed and time goes through here, so that no count or guess passes for a measurement.
import { cost, duration, figure, times } from "../lib/format.js";
import { html } from "../lib/ui.js";

export const ABOUT_PACKETS =
  "A packet is a group of instructions that Hexagon starts together. An emulator counted them, so they are not times.";
export const ABOUT_KINDS = {
  trace: "A trace is a list of TVM's scheduling steps, which are applied to your own function.",
  replacement:
    "A replacement is a new function that takes the same arguments as yours, and computes the same result in another way.",
};

export const Source = ({ timing }) =>
  ({
    emulated: html`<span class="chip emulated" title=${ABOUT_PACKETS}>emulated</span>`,
    none: html`<span class="chip unmeasured"
      title="This kernel was built, but not timed.">not measured</span>`,
  })[timing];

export const Cost = ({ value, timing }) =>
  value && html`<span class=${timing}>${cost(value, timing)}</span>`;

/** The next three take a job's best, a record, or a model's function. */
export const kindOf = ({ rewrite }) => (rewrite ? "replacement" : "trace");

export const Rule = ({ of }) =>
  of?.rule && html`${of.rule}<small title=${ABOUT_KINDS[kindOf(of)]}>${kindOf(of)}</small>`;

export function Result({ of: { timing, gflops, latency_s, packets, verified_on }, brief, isSum }) {
  const speed = gflops ? `${figure(gflops)} GFLOP/s` : null;
  const byEmulator = timing === "none" && verified_on === "emulator";
  return html`<span class="result" data-timing=${timing}>
    ${speed ?? html`<${Cost} value=${latency_s ?? packets} timing=${timing} />`}
    ${" "}<${Source} timing=${timing} />
    ${!verified_on && html`${" "}<span class="chip warn">unverified</span>`}
    ${speed && !brief && html`<small>${duration(latency_s)}${isSum && " summed"}</small>`}
    ${byEmulator && !brief && html`<small>verified on an emulator</small>`}
  </span>`;
}

/** Our speed over another's. A loss is red, and says so. */
export const Ratio = ({ of }) =>
  of &&
  (of < 1
    ? html`<span class="loss">${times(of)} <span class="chip bad">slower</span></span>`
    : times(of));

/** A failed trial's cause, less a start that only repeats its status. */
export const causeOf = ({ cause }) => cause?.replace(/^the (build failed|kernel crashed): /, "");
