// A model, as its log builds it, beside the file or module that the user gave.
import { withServer } from "../form/request.js";
import { counted, duration, times } from "../lib/format.js";
import { colour, series } from "../lib/theme.js";
import { html } from "../lib/ui.js";
import { Card, Nothing, Stats, Table } from "../parts/basics.js";
import { Plot, axis, line } from "../parts/chart.js";
import { Code } from "../parts/code.js";
import { Ratio } from "../parts/result.js";
import { Precision } from "./precision.js";
import { isLive } from "./progress.js";

const TITLE = "Compared with its source";
const OUTPUTS_SHOWN = 8;
const ABOUT_SKIPPING =
  "\nTo go without the check, submit the model again with Compare with ONNX Runtime turned off.";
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

export const labelOf = ({ sizes }) =>
  Object.entries(sizes)
    .map(([name, value]) => `${name}=${value}`)
    .join(" ");
const speedOf = (report) => report.source_latency_s / report.latency_s;

const SIZE_COLUMNS = [
  ["Sizes", labelOf],
  ["Built model", ({ latency_s }) => duration(latency_s), "number"],
  ["Source", ({ source_latency_s }) => duration(source_latency_s), "number"],
  ["Speed", (each) => html`<${Ratio} of=${speedOf(each)} />`, "number"],
];

/** Where several dimensions vary, a point's size is their product. */
function SpeedBySize({ timed, source }) {
  const varying = Object.keys(timed[0].sizes).filter((name) =>
    timed.some(({ sizes }) => sizes[name] !== timed[0].sizes[name]),
  );
  const extentOf = ({ sizes }) => varying.reduce((all, name) => all * Math.max(1, sizes[name]), 1);
  const data = timed.map((report) => ({ x: extentOf(report), y: speedOf(report), report }));
  const extents = data.map(({ x }) => x);
  const tone = ({ raw }) => colour(raw?.y < 1 ? "bad" : series(0));
  const look = { pointRadius: 4, pointHitRadius: 6, pointStyle: "circle" };
  Object.assign(look, { pointBackgroundColor: tone, pointBorderColor: tone });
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
  const describe = ({ report, y }) => (report ? [labelOf(report), times(y)] : source);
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
        html`<p class="notice warn">At ${labelOf(each)} the source did not run: ${each.reason}.</p>`,
    )}
    ${
      timed.length > 0 &&
      html`<div class="columns">
        ${timed.length > 1 && html`<${SpeedBySize} timed=${timed} source=${source} />`}
        <div><${Table} columns=${SIZE_COLUMNS} rows=${timed} /></div>
      </div>`
    }`;
}

/** For a range it gives the geometric mean and the worst size. */
function Speed({ found }) {
  const { speed_vs_source: speed, worst_size: worst } = found;
  if (!speed) return null;
  const ratio = html`<${Ratio} of=${speed} />`;
  const stats = worst
    ? [
        ["Speed", ratio, "that of the source, as the sizes' geometric mean"],
        ["Worst size", html`<${Ratio} of=${speedOf(worst)} />`, labelOf(worst)],
      ]
    : [
        ["Speed", ratio, "that of the source"],
        ["Built model", duration(found.latency_s), "for one inference"],
        ["Source", duration(found.source_latency_s), found.source],
      ];
  return html`<${Stats} stats=${stats} />
    ${found.busy && html`<p class="notice warn">${TOO_BUSY}</p>`}`;
}

/** Only a model that is right, and slower at no size, is shown in green. */
function Verdict({ found, hasFailed }) {
  if (found.outcome === "failed") {
    const first = found.operator && html`, first at <code>${found.operator}</code>`;
    return html`<p class="notice bad">The built model failed this check${first}. Do not use it.</p>`;
  }
  if (found.outcome === "unchecked") {
    return html`<p class="notice ${hasFailed ? "bad" : "warn"}">The built model was not checked: ${found.reason}.${hasFailed && ABOUT_SKIPPING}</p>`;
  }
  const graph = found.precision ? ", on the graph in the chosen precisions" : "";
  const agrees = `gives the outputs of ${found.source}${graph}`;
  const timed = found.sizes.filter((each) => each.latency_s && each.source_latency_s);
  const losses = timed.filter((each) => speedOf(each) < 1).length;
  const isSlower = (found.speed_vs_source ?? 1) < 1;
  if (!isSlower && !losses) return html`<p class="notice good">The built model ${agrees}.</p>`;
  const where = timed.length ? ` at ${losses} of the ${counted(timed.length, "size")} timed` : "";
  return html`<p class="notice ${isSlower ? "bad" : "warn"}">The built model is slower than its source${where}. It ${agrees}.</p>`;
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

/** The comparison that speaks for a job: its own, or else that of a compilation which used it. */
export const comparisonOf = ({ comparison, compiled }) =>
  comparison?.outcome === "unchecked" || !comparison ? compiled?.comparison : comparison;

export function Findings({ found, outlook, hasFailed }) {
  const outputs = found.outputs.toSorted((a, b) => a.agrees - b.agrees);
  const others = outputs.length - OUTPUTS_SHOWN;
  return html`<${Verdict} found=${found} hasFailed=${hasFailed} />
    ${found.unreached.map(
      (name) => html`<p class="notice warn">No input reached ${name}, so it was not checked.</p>`,
    )}
    <${Speed} found=${found} />
    ${!hasFailed && html`<${Gain} found=${found} outlook=${outlook} />`}
    <${BySize} reports=${found.sizes} source=${found.source} />
    ${outputs.length > 0 && html`<${Table} columns=${COLUMNS} rows=${outputs.slice(0, OUTPUTS_SHOWN)} />`}
    ${others > 0 && html`<small>The job's JSON also lists ${counted(others, "other output")}.</small>`}`;
}

/** In the place of a comparison that has not been made. */
function Missing({ job, details: { has_file: hasFile, check_command: command } }) {
  if (isLive(job) && hasFile) {
    return html`<${Nothing}>The comparison of outputs and speed is made when tuning ends.<//>`;
  }
  if (job.state === "failed")
    return html`<${Nothing}>The job failed before it had a model to compare.<//>`;
  const cause = isLive(job)
    ? "The server does not have the model's weights, so it will not compare the result with its source."
    : "The built model was not checked, since the server does not have its weights.";
  return html`<p class="notice warn">${cause} A build from the log is checked before you get it.</p>
    <${Gain} found=${{}} outlook=${job.outlook} />
    ${
      command &&
      html`<${Code} title="To compare the two${isLive(job) ? " once the job has ended" : ""}, run this where the file is"
        kind="sh" text=${withServer(command)} wraps />`
    }`;
}

export function Comparison({ job, details }) {
  const found = job.comparison;
  if (!found || (found.outcome === "unchecked" && details.lacks_comparison)) {
    return (
      !job.compiled &&
      html`<${Card} title=${TITLE}><${Missing} job=${job} details=${details} /><//>`
    );
  }
  return html`<${Card} title=${TITLE}
    note=${found.inputs && `Both ran on ${found.inputs}.${found.device ? ` The device was ${found.device}.` : ""}`}>
    <${Findings} found=${found} outlook=${job.outlook} hasFailed=${job.state === "failed"} />
  <//>
  <${Precision} found=${found.precision} />`;
}
