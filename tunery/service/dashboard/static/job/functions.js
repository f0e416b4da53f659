// A model's functions, by their share of its time.
import { cost, percent, whole } from "../lib/format.js";
import { amend, jobLink } from "../lib/routing.js";
import { html } from "../lib/ui.js";
import { Card, Meter, State, Table } from "../parts/basics.js";
import { Plot, axis, marks } from "../parts/chart.js";
import { Field } from "../parts/field.js";
import { ABOUT_KINDS, Cost, Ratio, Result, Source, kindOf } from "../parts/result.js";
import { stateOf } from "./progress.js";

const PLOTTED = 12;
// A long name keeps its end, which may be all that tells it from another.
const END = 7;
const PROFILED = "Before is the compiler's first guess, as it ran in the model.";
const AS_WRITTEN =
  "Before is the function with no schedule at all, which any runtime would beat, and it is timed only if the budget allows.";

const before = (each) => each.untuned_s ?? each.untuned_packets;
const after = (each) => each.latency_s ?? each.packets;

/** The functions at one of a range's tuned sizes, with their shares of the time there. */
const at = (size, functions) =>
  functions
    .filter(({ shares }) => Object.hasOwn(shares, size))
    .map((each) => ({ ...each, share: each.shares[size] }))
    .sort((a, b) => b.share - a.share);

export function Functions({ job, size: asked }) {
  const sizes = [...new Set(Object.values(job.workload.sampled_at ?? {}))];
  const size = sizes.includes(asked) ? asked : sizes[Math.floor((sizes.length - 1) / 2)];
  const functions = size ? at(size, job.functions) : job.functions;
  const has = (value) => functions.some(value);
  const columns = [
    [
      "Function",
      (each) => html`<a href=${jobLink(job.id, { function: each.name })}>${each.function}</a>
      <small class=${each.error ? "problem" : ""}>${each.error ?? (each.rule && `${each.rule}, a ${kindOf(each)}`)}</small>`,
    ],
    ["State", (each) => html`<${State} state=${stateOf(each, job)} />`],
    has(({ share }) => share) && [
      "Share",
      ({ share }) =>
        share &&
        html`${percent(share)}<${Meter} share=${share} label="Share of the model's time" />`,
      "tight",
    ],
    ["Calls", ({ calls }) => whole(calls), "number"],
    has(before) && [
      "Before",
      (each) => html`<${Cost} value=${before(each)} timing=${each.timing} />`,
      "number",
    ],
    has(after) && [
      has(before) ? "After" : "One call",
      (each) => html`<${Cost} value=${after(each)} timing=${each.timing} />`,
      "number",
    ],
    has(before) && [
      "Gain",
      (each) =>
        each.rule &&
        before(each) &&
        html`<span class=${each.timing}><${Ratio} of=${before(each) / after(each)} /></span>`,
      "number",
    ],
    has(({ roof_share }) => roof_share) && [
      "Of the roof",
      ({ roof_share }) => roof_share && percent(roof_share),
      "number",
    ],
    has(({ rule }) => rule) && [
      "Result",
      (each) => each.rule && html`<${Result} of=${each} brief />`,
      "number",
    ],
    ["Trials", ({ trials_done }) => whole(trials_done), "number"],
  ];
  const hasState = (wanted) => has(({ state }) => state === wanted);
  const note = [
    has(after) && "Times are for one call.",
    has(before) && (Object.keys(job.workload.profile ?? {}).length ? PROFILED : AS_WRITTEN),
    hasState("guessed") &&
      "A guessed function had little to gain, or got no trial, and has the compiler's first guess.",
    hasState("predicted") && "A predicted function got no trial, so its kernel was not timed.",
    hasState("reused") && "A reused function takes a kernel that was found before.",
    has(({ rule }) => rule) &&
      `Under each name is the rule, or family of kernels, that won. ${ABOUT_KINDS.trace} ${ABOUT_KINDS.replacement}`,
  ];
  return html`${
    size &&
    html`<div class="fields few"><${Field} label="Tuned size" value=${size}
      options=${sizes.map((each) => [each])} onChange=${(size) => amend({ size })}
      hint="Each function is tuned at a few sizes. Shares are of the time at this one." /></div>`
  }
    <${BeforeAndAfter} job=${job} functions=${functions} size=${size} />
    <${Card} title="Functions" note=${note.filter(Boolean).join(" ")}>
      <${Table} columns=${columns} rows=${functions} rowKey=${({ name }) => name} />
      ${Object.entries(job.workload.not_tunable ?? {}).map(
        ([name, reason]) =>
          html`<p><code>${name}</code> is built without tuning, since ${reason}.</p>`,
      )}
    <//>`;
}

function BeforeAndAfter({ job, functions, size }) {
  const timed = functions.filter(after).slice(0, PLOTTED);
  if (!timed.length) return null;
  const { timing } = timed[0];
  const look = { hollow: timing === "emulated", radius: 5, opacity: 1 };
  const points = (of) => timed.filter(of).map((each) => ({ x: of(each), y: each.name }));
  function make() {
    const y = axis("", { type: "category", format: null, offset: true });
    const room = Math.min(40, Math.floor(innerWidth / 22));
    const cut = (name) =>
      name.length > room ? `${name.slice(0, room - END - 1)}…${name.slice(-END)}` : name;
    y.ticks = { autoSkip: false, callback: (place) => cut(timed[place].function) };
    return {
      labels: timed.map(({ name }) => name),
      datasets: [
        { label: "after", data: points(after), ...marks("series-0", look) },
        { label: "before", data: points(before), ...marks("edge", look), pointStyle: "rectRot" },
      ],
      x: axis("One call", {
        type: "logarithmic",
        format: (value) => cost(value, timing),
      }),
      y,
    };
  }
  return html`<${Card} title="The heaviest functions${timed.some(before) ? ", before and after" : ""}" aside=${html`<${Source}
    timing=${timing} />`}>
    <${Plot} label="The table below, on a logarithmic scale" tall=${timed.length > 8} make=${make}
      inputs=${[job, size]} legend=${timed.some(before)}
      describe=${({ x, y }, { label }) => [y, `${label}: ${cost(x, timing)}`]}
      open=${({ y }) => (location.hash = jobLink(job.id, { function: y }))} />
  <//>`;
}
