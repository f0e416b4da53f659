// A job, a model's job, or one function of a model.
import { Apply } from "../job/apply.js";
import { Compare } from "../job/compare.js";
import { Comparison } from "../job/comparison.js";
import { Compiled } from "../job/compiled.js";
import { Functions } from "../job/functions.js";
import { Kernel } from "../job/kernel.js";
import { byRule, loadPoints, scaleOf, winnerOf } from "../job/points.js";
import { isLive, isRoof } from "../job/progress.js";
import { Failures, Search, TimeSplit } from "../job/search.js";
import { aboutPackets, functionStats, jobStats } from "../job/stats.js";
import { Top } from "../job/top.js";
import { CALM, LIVE, usePolled } from "../lib/loading.js";
import { jobLink, link, withQuery } from "../lib/routing.js";
import { html, useLayoutEffect, useMemo, useState } from "../lib/ui.js";
import { Heading, Pending, Stats, Tabs } from "../parts/basics.js";

const NO_TRIALS = [];
const TABS = {
  job: { search: "Search", code: "Best kernel", compare: "Compare trials", apply: "Apply" },
  function: { search: "Search", code: "Best kernel", compare: "Compare trials" },
  model: { functions: "Functions", time: "Time and failures", apply: "Apply" },
};

export function Job({ id, query }) {
  const [every, setEvery] = useState(LIVE);
  const { data: job, error } = usePolled(`v1/jobs/${id}`, every);
  const path = (name) => withQuery(`dashboard/jobs/${id}/${name}`, { function: query.function });
  const { data: details, error: noDetails } = usePolled(path("details"), every);
  const isModel = job?.functions && !query.function;
  const { data: points } = usePolled(!isModel && path("points"), every, { load: loadPoints });
  useLayoutEffect(() => {
    // The last trials may have come just after the others were asked, so one more round is quick.
    const timer = job && !isLive(job) && setTimeout(() => setEvery(CALM), 2 * LIVE);
    return () => clearTimeout(timer);
  }, [job?.state]);
  const part = job?.functions?.find(({ name }) => name === query.function);
  if (error || (job && query.function && !part)) {
    return html`<${Heading} title=${job ? "No such function" : "The job cannot be shown"} />
      ${error && html`<${Pending} error=${error} />`}<a href=${link("/")}>Go to the jobs</a>`;
  }
  if (!job) return html`<${Pending} />`;
  if (isRoof(job)) {
    return html`<${Top} job=${job} />
      <p>This job measures the most arithmetic and memory traffic that the device can do. The result
        is drawn on the page of <a href=${link("/records")}>records</a>.</p>`;
  }
  return html`<${Found} ...${{ job, part, query, details, points, error: noDetails }} />`;
}

function Found({ job, part, query, details, points, error }) {
  const kind = part ? "function" : job.functions ? "model" : "job";
  const trials = points?.trials ?? NO_TRIALS;
  const rules = useMemo(() => byRule(trials), [trials]);
  const scale = useMemo(
    () => scaleOf(points?.timing, details ?? {}),
    [points?.timing, details?.flops, details?.nbytes],
  );

  const tab = Object.hasOwn(TABS[kind], query.tab) ? query.tab : Object.keys(TABS[kind])[0];
  const best = part ?? job.best;
  const winner = useMemo(() => details && winnerOf(best, details, trials), [best, details, trials]);
  const given = { job, best, winner, query, details, rules, scale, trials };
  const views = {
    search: () => html`<${Search} ...${given} />`,
    code: () => html`<${Kernel} ...${given} />`,
    compare: () => html`<${Compare} ...${given} />`,
    apply: () => html`<${Apply} job=${job} details=${details} />`,
    functions: () => html`<${Functions} job=${job} size=${query.size} />`,
    time: () => html`<div class="columns">
      <${TimeSplit} job=${job} split=${details.time_split} />
      <${Failures} failures=${details.failures} linked=${false} />
    </div>`,
  };
  // Against the winner, the first other trial shows what the search has changed.
  const extra = { compare: { b: trials.find(({ number }) => number !== winner?.number)?.number } };
  const tabs = Object.entries(TABS[kind]).map(([key, title]) => [
    jobLink(job.id, { function: part?.name, tab: key, ...extra[key] }),
    title,
    key === tab,
  ]);
  const isReady = details && (points || kind === "model");
  return html`<${Top} job=${job} part=${part} details=${details} />
    ${kind === "model" && details && html`<${Comparison} job=${job} details=${details} />`}
    ${kind === "model" && job.compiled && html`<${Compiled} report=${job.compiled} />`}
    <${Stats} stats=${part ? functionStats(part) : jobStats(job)} />
    ${aboutPackets(best)}
    <${Tabs} label="Views of the job" tabs=${tabs} />
    ${isReady ? views[tab]() : html`<${Pending} error=${error} />`}`;
}
