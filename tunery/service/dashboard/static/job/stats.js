// The figures at the top of a job's page, as `Stats` takes them.
import { counted, duration, percent, whole } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Meter } from "../parts/basics.js";
import { ABOUT_PACKETS, Ratio, Result } from "../parts/result.js";
import { comparisonOf } from "./comparison.js";
import { budgetUsed, isLive, isRanged } from "./progress.js";

const CHECKS = { device: "verified on the device", emulator: "verified on an emulator" };

const bestStats = (best, name, remark) => [
  ["Best", best ? html`<${Result} of=${best} brief />` : "–", CHECKS[best?.verified_on]],
  best?.latency_s && [name, duration(best.latency_s), remark],
];

export const aboutPackets = (best) => best?.packets && html`<small>${ABOUT_PACKETS}</small>`;

export function jobStats(job) {
  const time = job.functions
    ? ["Sum of the functions", "each timed alone"]
    : ["Latency", job.best?.packs_ahead ? "one call, with the weights packed ahead" : "one call"];
  const isOver = job.trials && job.trials_done > job.trials;
  const trials = isOver
    ? `for a budget of ${whole(job.trials)}, since a job ends with a checked kernel`
    : "each tries one kernel";
  const seconds = job.seconds && `for a budget of ${duration(job.seconds)}`;
  // A comparison says more than a sum does, and a range's sum is the time of no call.
  const hasBest = !isRanged(job) && !comparisonOf(job);
  return [
    ...(hasBest ? bestStats(job.best, ...time) : []),
    job.speed_vs_numpy && [
      "Against NumPy",
      html`<${Ratio} of=${job.speed_vs_numpy} />`,
      "its speed on this machine",
    ],
    [
      "Trials",
      whole(job.trials_done) + (job.trials && !isOver ? ` of ${whole(job.trials)}` : ""),
      `${trials}; ${whole(job.trials_failed)} failed`,
    ],
    [
      "Time spent",
      duration(job.seconds_used),
      html`${seconds}${isLive(job) && html`<${Meter} share=${budgetUsed(job)} label="Budget used" />`}`,
    ],
  ];
}

export const functionStats = (part) => [
  ...bestStats(part.rule && part, "Latency", "one call"),
  [
    "Share of the model",
    part.share ? percent(part.share) : "–",
    [counted(part.calls, "call"), ...Object.keys(part.shares).slice(0, 1)].join(" at "),
  ],
  ["Trials", whole(part.trials_done), `in ${duration(part.seconds_used)}`],
];
