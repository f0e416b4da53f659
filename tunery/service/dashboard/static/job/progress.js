import { counted, duration } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Meter } from "../parts/basics.js";

export const isLive = (job) => ["queued", "running"].includes(job?.state);
export const isRoof = (job) => job.workload.op === "roof";
export const hasLog = (job) =>
  !!(job.best || job.state === "succeeded" || job.functions?.some(({ rule }) => rule));
export const isRanged = (job) => Object.keys(job.workload.sampled_at ?? {}).length > 0;

/** A function that is still waiting when its job has ended will never have its turn. */
export const stateOf = ({ state }, job) =>
  state === "waiting" && !isLive(job) ? "not_tuned" : state;

/** It stops at the first budget reached. */
export const budgetUsed = (job) =>
  Math.min(
    1,
    Math.max(
      job.trials ? job.trials_done / job.trials : 0,
      job.seconds ? job.seconds_used / job.seconds : 0,
    ),
  );

export const Progress = ({ job }) =>
  html`${!isRoof(job) && `${counted(job.trials_done, "trial")}, `}${duration(job.seconds_used)}
    ${isLive(job) && html`<${Meter} share=${budgetUsed(job)} label="Budget used" />`}`;
