// The best kernel's code, and how to take it home.
import { ONCE, usePolled } from "../lib/loading.js";
import { here, withQuery } from "../lib/routing.js";
import { html, useState } from "../lib/ui.js";
import { Card, Download, Nothing, Pending, Tabs } from "../parts/basics.js";
import { Code } from "../parts/code.js";

const PARTS = { schedule: "Schedule", tir: "Scheduled TIR", source: "Generated code" };

export function Kernel({ job, best, query }) {
  if (!best?.rule) return html`<${Card}><${Nothing}>There is no kernel yet.<//><//>`;
  return html`<${Listings} job=${job} isRewrite=${best.rewrite}
    version=${best.trial_id ?? best.latency_s ?? best.packets} query=${query} />`;
}

/** A build pauses all timing, so a new best is built only when the user asks. */
function Listings({ job, isRewrite, version, query }) {
  const [shown, show] = useState(version);
  const { data, error } = usePolled(
    withQuery(`dashboard/jobs/${job.id}/code`, { function: query.function, shown }),
    ONCE,
  );
  const part = Object.hasOwn(PARTS, query.part) ? query.part : isRewrite ? "tir" : "schedule";
  const listing = data?.[part];
  const files = withQuery(`v1/jobs/${job.id}/kernel`, { function: query.function });
  return html`<${Card}>
    <div class="row spread">
      <${Tabs} label="Code"
        tabs=${Object.entries(PARTS).map(([key, title]) => [here({ part: key }), title, key === part])} />
      <div class="row">
        ${
          shown !== version &&
          html`<button
          onClick=${() => show(version)}>Show the latest best</button>`
        }
        <${Download} path=${files}>Download the kernel's files<//>
      </div>
    </div>
    ${
      listing
        ? html`<${Code} title=${listing.file} kind=${listing.file.split(".").at(-1)}
          text=${listing.text} />`
        : html`<${Pending} error=${error}>Building the kernel, which takes a few seconds…<//>`
    }
    ${isRewrite && html`<small>This record replaces the function, so its schedule does nothing.</small>`}
    ${listing?.is_cut && html`<small>This is its beginning. The download has all of it.</small>`}
  <//>`;
}

export function Apply({ job, snippet }) {
  if (!snippet) return html`<${Card}><${Nothing}>There is no log yet.<//><//>`;
  return html`<${Card} title="Apply the log with stock TVM">
    <div class="row">
      <${Download} class="primary" path="v1/jobs/${job.id}/log">Download the log<//>
      <${Download} path="v1/jobs/${job.id}/log?top=10">With the ten best records<//>
      ${!job.functions && html`<${Download} path="v1/jobs/${job.id}/kernel">The kernel's files<//>`}
    </div>
    <${Code} title="Unpack it" kind="sh" text="unzip tunery-${job.id}.zip -d log" wraps />
    <${Code} title="Then, in Python, with no Tunery installed" kind="py" text=${snippet} />
  <//>`;
}
