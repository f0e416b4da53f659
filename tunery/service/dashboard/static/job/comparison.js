// A model, as its log builds it, beside the file or module that the user gave.
import { counted, duration, times } from "../lib/format.js";
import { series } from "../lib/theme.js";
import { html } from "../lib/ui.js";
import { Card, Nothing, Stats, Table } from "../parts/basics.js";
import { Plot, axis, line } from "../parts/chart.js";
import { Precision } from "./precision.js";
import { isLive } from "./progress.js";

const TITLE = "Compared with its source";
const OUTPUTS_SHOWN = 8;
const NOT_MADE = "no comparison is stored. Run tunery check where the model's file is";
const TOO_BUSY = "The machine was too busy to tell: other programs took the CPU meanwhile.";

const size = (value) => (value ? String(Number(value.toPrecision(3))) : "0");

const COLUMNS = [
  ["Output", ({ name }) => name],
  [
    "Result",
    ({ agrees }) =>
      html`<span class="chip ${agrees ? "good" : "bad"}">${agrees ? "agrees" : "wrong"}</span>`,
  ],
  [
    "Largest error",
    ({ largest_error: error }) => (error === null ? "another shape or dtype" : size(error)),
    "number",
  ],
  ["Largest value", ({ largest_value }) => size(largest_value), "number"],
];

const label = ({ sizes }) =>
  Object.entries(sizes)
    .map(([name, value]) => `${name}=${value}`)
    .join(" ");
const speedOf = (report) => report.source_latency_s / report.latency_s;

const SIZE_COLUMNS = [
  ["Sizes", label],
  ["Built model", ({ latency_s }) => duration(latency_s), "number"],
  ["Source", ({ source_latency_s }) => duration(source_latency_s), "number"],
  ["Speed", (each) => times(speedOf(each)), "number"],
];

/** Where several dimensions vary, a point's size is their product. */
function SpeedBySize({ timed, source }) {
  const varying = Object.keys(timed[0].sizes).filter((name) =>
    timed.some(({ sizes }) => sizes[name] !== timed[0].sizes[name]),
  );
  const extentOf = ({ sizes }) => varying.reduce((all, name) => all * Math.max(1, sizes[name]), 1);
  const data = timed.map((report) => ({ x: extentOf(report), y: speedOf(report), report }));
  const extents = data.map(({ x }) => x);
  const look = { pointRadius: 4, pointHitRadius: 6, pointStyle: "circle" };
  const make = () => ({
    datasets: [
      {
        label: "built model",
        data,
        ...line(series(0), { ...look, showLine: varying.length === 1 }),
      },
      {
        label: source,
        data: [Math.min(...extents), Math.max(...extents)].map((x) => ({ x, y: 1 })),
        ...line("edge"),
      },
    ],
    x: axis(varying.join(" × "), { type: "logarithmic" }),
    y: axis("Speed over the source's", { beginAtZero: true, format: times }),
  });
  const describe = ({ report, y }) => (report ? [label(report), times(y)] : source);
  return html`<${Plot} label="Speed against size" make=${make} inputs=${[timed.length]}
    describe=${describe} />`;
}

function BySize({ reports = [], source }) {
  if (!reports.length) return null;
  const agreeing = reports.filter(({ outcome }) => outcome === "agrees");
  const timed = agreeing.filter(({ latency_s, source_latency_s }) => latency_s && source_latency_s);
  return html`<p>It agrees at ${agreeing.length} of the ${counted(reports.length, "size")} tried.</p>
    ${reports.map(
      (each) =>
        each.reason &&
        html`<p class="notice warn">At ${label(each)} the source did not run: ${each.reason}.</p>`,
    )}
    ${
      timed.length > 0 &&
      html`<div class="columns">
        ${timed.length > 1 && html`<${SpeedBySize} timed=${timed} source=${source} />`}
        <div><${Table} columns=${SIZE_COLUMNS} rows=${timed} /></div>
      </div>`
    }`;
}

/** For a range it gives the geometric mean and the worst size. A loss is said in words. */
function Speed({ found }) {
  const { speed_vs_source: speed, worst_size: worst } = found;
  if (!speed) return null;
  const losses = (found.sizes ?? []).filter((each) => each.latency_s && speedOf(each) < 1).length;
  const stats = worst
    ? [
        ["Speed", times(speed), "that of the source, as the sizes' geometric mean"],
        ["Worst size", times(speedOf(worst)), label(worst)],
      ]
    : [
        ["Speed", times(speed), "that of the source"],
        ["Built model", duration(found.latency_s), "for one inference"],
        ["Source", duration(found.source_latency_s), found.source],
      ];
  const where = speed < 1 ? "" : ` at ${counted(losses, "size")}`;
  return html`<${Stats} stats=${stats} />
    ${found.busy && html`<p class="notice warn">${TOO_BUSY}</p>`}
    ${
      (speed < 1 || losses > 0) &&
      html`<p class="notice bad">The built model was slower than its source${where}.</p>`
    }`;
}

const OUTLOOKS = {
  promising: "More time may help: functions that hold much of the time are far from the roof.",
  poor: "More time is unlikely to help much.",
  exhausted: "The search stopped early, since no function was worth another trial.",
};

/** What the search has gained, and whether to give it more time. */
function Gain({ found, outlook }) {
  const speed = found.speed_vs_first_guess;
  const sentences = [
    speed && `The tuned model ran at ${times(speed)} the speed of the compiler's first guess.`,
    found.keeps_first_guess && "The first guess was faster, so the log builds that.",
    OUTLOOKS[outlook],
  ].filter(Boolean);
  return sentences.length > 0 && html`<p>${sentences.join(" ")}</p>`;
}

export function Comparison({ job }) {
  if (isLive(job)) {
    return html`<${Card} title=${TITLE}><${Nothing}>
      The comparison of outputs and speed is made when tuning ends.
    <//><//>`;
  }
  const found = job.comparison ?? { outcome: "unchecked", reason: NOT_MADE, outputs: [] };
  const verdict = {
    agrees: html`<p class="notice good">The built model gives the outputs of ${found.source}${
      found.precision && ", on the graph in the chosen precisions"
    }.</p>`,
    failed: html`<p class="notice bad">The built model failed this check${
      found.operator && html`, first at <code>${found.operator}</code>`
    }. Do not use it.</p>`,
    unchecked: html`<p class="notice warn">The built model was not checked: ${found.reason}.</p>`,
  }[found.outcome];
  const outputs = found.outputs.toSorted((a, b) => a.agrees - b.agrees);
  const others = outputs.length - OUTPUTS_SHOWN;
  return html`<${Card} title=${TITLE}
    note=${found.inputs && `Both ran on ${found.inputs}. The device was ${found.device}.`}>
    ${verdict}
    ${found.unreached?.map(
      (name) => html`<p class="notice warn">No input reached ${name}, so it was not checked.</p>`,
    )}
    <${Speed} found=${found} />
    <${Gain} found=${found} outlook=${job.outlook} />
    <${BySize} reports=${found.sizes} source=${found.source} />
    ${outputs.length > 0 && html`<${Table} columns=${COLUMNS} rows=${outputs.slice(0, OUTPUTS_SHOWN)} />`}
    ${others > 0 && html`<small>The job's JSON also lists ${counted(others, "other output")}.</small>`}
  <//>
  <${Precision} found=${found.precision} />`;
}
