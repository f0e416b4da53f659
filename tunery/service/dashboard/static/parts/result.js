// Every speed and time goes through here, so that no count or guess passes for a measurement.
import { cost, duration, figure } from "../lib/format.js";
import { html } from "../lib/ui.js";

export const Source = ({ timing }) =>
  ({
    emulated: html`<span class="chip emulated"
      title="An emulator's count of packets, not a time">emulated</span>`,
    none: html`<span class="chip unmeasured" title="Built, and not timed">not measured</span>`,
  })[timing];

export const Cost = ({ value, timing }) =>
  value && html`<span class=${timing}>${cost(value, timing)}</span>`;

/** A job's best, a record, or a model's function. */
export function Result({ of: { timing, gflops, latency_s, packets, verified }, brief }) {
  const speed = gflops ? `${figure(gflops)} GFLOP/s` : null;
  return html`<span class="result" data-timing=${timing}>
    ${speed ?? html`<${Cost} value=${latency_s ?? packets} timing=${timing} />`}
    ${" "}<${Source} timing=${timing} />
    ${!verified && html`${" "}<span class="chip warn">unverified</span>`}
    ${speed && !brief && html`<small>${duration(latency_s)}</small>`}
  </span>`;
}
