import { counted, duration } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Meter } from "../parts/basics.js";

export const isLive = (job) => ["queued", "running"].includes(job.state);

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
  html`${counted(job.trials_done, "trial")}, ${duration(job.seconds_used)}
    ${isLive(job) && html`<${Meter} share=${budgetUsed(job)} label="Budget used" />`}`;
