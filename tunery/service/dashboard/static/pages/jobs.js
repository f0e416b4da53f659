import { curlOf, operatorRequest, withServer } from "../form/request.js";
import { comparisonOf } from "../job/comparison.js";
import { Progress, isRanged } from "../job/progress.js";
import { counted, targetName, whole } from "../lib/format.js";
import { LIVE, usePolled } from "../lib/loading.js";
import { filterBy, jobLink, link, withQuery } from "../lib/routing.js";
import { html } from "../lib/ui.js";
import { Ago, Card, Heading, Nothing, Pager, Pending, State, Table } from "../parts/basics.js";
import { Code } from "../parts/code.js";
import { Field } from "../parts/field.js";
import { Ratio, Result, Rule } from "../parts/result.js";

const PAGE = 25;
const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];
const LONGEST_REMARK = 160;

function remark({ error, waiting_for }) {
  const text = error ?? (waiting_for && `Waiting for ${waiting_for}`);
  return text?.length > LONGEST_REMARK ? `${text.slice(0, LONGEST_REMARK)}…` : text;
}

/** A model is judged against its source. A sum over a range's sizes would be the time of no call. */
function Best({ job }) {
  const { speed_vs_source: speed, worst_size: worst, outcome } = comparisonOf(job) ?? {};
  if (outcome === "failed") return null;
  if (!speed) {
    return (
      job.best && !isRanged(job) && html`<${Result} of=${job.best} isSum=${!!job.functions} />`
    );
  }
  const least = worst && worst.source_latency_s / worst.latency_s;
  return html`<${Ratio} of=${speed} /><small>its source's speed</small>
    ${speed >= 1 && least && least < 1 && html`<small><${Ratio} of=${least} /> at its worst size</small>`}`;
}

const COLUMNS = [
  ["Job", (job) => html`<a href=${jobLink(job.id)}>${job.title}</a><small>${remark(job)}</small>`],
  ["State", (job) => html`<${State} state=${job.state} />`],
  ["Target", (job) => targetName(job.target, job.device?.target), "target"],
  ["Progress", (job) => html`<${Progress} job=${job} />`, "tight"],
  ["Best", (job) => html`<${Best} job=${job} />`, "number"],
  [
    "Rule",
    (job) =>
      job.functions
        ? counted(new Set(job.functions.map((each) => each.function)).size, "function")
        : html`<${Rule} of=${job.best} />`,
    "tight",
  ],
  ["Submitted", (job) => html`<${Ago} time=${job.created_at} />`, "number"],
];

export function Jobs({ query }) {
  const { state, target, search, before } = query;
  const path = withQuery("v1/jobs", { state, target, search, before, limit: PAGE });
  const { data: page, error, path: answered } = usePolled(path, LIVE, { lingers: true });
  const { data: summary } = usePolled("dashboard/summary", 3 * LIVE);
  const heading = html`<${Heading} title="Jobs"
    below="A job searches for the fastest kernels for one operator or model.">
    <a class="button primary" href=${link("/new")}>New job</a>
  <//>`;
  if (answered === path && page && !page.jobs.length && !(state || target || search || before)) {
    return html`${heading}<${FirstJob} />`;
  }
  const count = (state) => (summary ? ` (${whole(summary.jobs[state] ?? 0)})` : "");
  const targets = new Set([...(summary?.targets ?? []), ...(target ? [target] : [])]);
  return html`${heading}
    <${Card} note="A trial builds, checks and times one kernel. A rule is the family of kernels that the best one comes from.">
      <div class="fields few" role="search">
        <${Field} label="Search" type="search" placeholder="conv2d k=64" maxlength="200"
          value=${search} onChange=${filterBy("search")} />
        <${Field} label="State" value=${state} onChange=${filterBy("state")}
          options=${[["", "Any"], ...STATES.map((state) => [state, state + count(state)])]} />
        <${Field} label="Target" value=${target} onChange=${filterBy("target")}
          options=${[["", "Any"], ...[...targets].map((each) => [each, targetName(each)])]} />
      </div>
      ${!page && html`<${Pending} error=${error} />`}
      ${page?.jobs.length === 0 && html`<${Nothing}>No job matches.<//>`}
      ${
        page?.jobs.length > 0 &&
        html`<${Table} columns=${COLUMNS} rows=${page.jobs}
        rowKey=${(job) => job.id} />`
      }
      <${Pager} before=${before} next=${page?.next} />
    <//>`;
}

function FirstJob() {
  const request = operatorRequest({ op: "matmul", m: 512, n: 512, k: 512 }, { seconds: 30 });
  const command = withServer("tunery tune matmul m=512 n=512 k=512 --seconds 30");
  return html`<${Card} title="Tune your first kernel">
    <p>
      There are no jobs yet. <a href=${link("/new")}>Fill in the form</a> with an operator, a TIR
      function or an ONNX model, or send one from a shell. It will appear here at once.
    </p>
    <${Code} title="With the command line" kind="sh" text=${command} wraps />
    <${Code} title="With curl" kind="sh" text=${curlOf(request)} wraps />
  <//>`;
}
