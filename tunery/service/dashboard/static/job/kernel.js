// The best kernel's code.
import { ONCE, usePolled } from "../lib/loading.js";
import { here, withQuery } from "../lib/routing.js";
import { html, useState } from "../lib/ui.js";
import { Card, Download, Nothing, Pending, Tabs } from "../parts/basics.js";
import { Code } from "../parts/code.js";
import { ABOUT_KINDS } from "../parts/result.js";
import { isLive } from "./progress.js";

const PARTS = { schedule: "Schedule", tir: "Scheduled TIR", source: "Generated code" };

// The id comes before the title, which may be cut.
export const logName = (job, what = "log") => `tunery-${what} ${job.id.slice(0, 8)} ${job.title}`;

export function Kernel({ job, best, query }) {
  if (!best?.rule) {
    return html`<${Card}><${Nothing}>${isLive(job) ? "There is no kernel yet." : "This job stored no kernel for it."}<//><//>`;
  }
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
        <${Download} path=${files}
          name=${logName({ ...job, title: query.function ?? job.title }, "kernel")}>Download the kernel's files<//>
      </div>
    </div>
    ${
      listing
        ? html`<${Code} title=${listing.file} kind=${listing.file.split(".").at(-1)}
          text=${listing.text} />`
        : html`<${Pending} error=${error}>Building the kernel, which takes a few seconds…<//>`
    }
    <small>${
      isRewrite
        ? `This kernel is a replacement, so its schedule does nothing. ${ABOUT_KINDS.replacement}`
        : `This kernel is a trace. ${ABOUT_KINDS.trace}`
    }</small>
    ${listing?.is_cut && html`<small>Only the start of the file is shown. The download has all of it.</small>`}
  <//>`;
}
