// The top of a job's page: what the job is, what can be done with it, and what stands in its way.
import { post, useMayWrite } from "../lib/api.js";
import { deviceName, targetName, tensor } from "../lib/format.js";
import { jobLink, link } from "../lib/routing.js";
import { html, useRef, useState } from "../lib/ui.js";
import { Action, Ago, Download, Heading, State } from "../parts/basics.js";
import { logName } from "./kernel.js";
import { TuneMore } from "./more.js";
import { hasLog, isLive, isRoof, stateOf } from "./progress.js";

function Relatives({ details: { continues, continued_by: later } }) {
  if (!continues && !later.length) return null;
  const laterLink = (id, place) =>
    html`${place > 0 && ", "}<a href=${jobLink(id)}>${later.length > 1 ? `later job ${place + 1}` : "a later job"}</a>`;
  return html`<p>
    ${continues && html`This job goes on from <a href=${jobLink(continues)}>an earlier job</a>.${" "}`}
    ${later.length > 0 && html`The search goes on in ${later.map(laterLink)}.`}
  </p>`;
}

export function Top({ job, part, details }) {
  const [tuningMore, setTuningMore] = useState(false);
  const opener = useRef();
  const locked = useMayWrite() ? {} : { disabled: true, title: "Your token may only read." };
  const { model, threads, target } = job.device ?? {};
  const isCpu = target?.kind === "llvm" && target.mtriple !== "hexagon";
  const device = deviceName(model, threads, isCpu && "cpu");
  const below = html`<${State} state=${part ? stateOf(part, job) : job.state} />
    ${part && html`<span>in <a href=${jobLink(job.id)}>${job.title}</a> ·</span>`}
    <span>${targetName(job.target, target)}${device && ` on ${device}`} · submitted <${Ago}
      time=${job.created_at} /></span>`;
  const mayRun = !part && details?.compiled_snippet && hasLog(job) && job.state !== "failed";
  // The comparison's card says why a check could not be made.
  const isUnchecked = job.comparison?.outcome === "unchecked";
  const cause = part ? part.error : !isUnchecked && job.error;
  // For a first guess, the model's comparison says whether it was checked.
  const unverified = !part && job.best?.trial_id && job.best.unverified_because;
  const tensors = details?.arguments.map((each) => `${each.name}: ${tensor(each)}`).join(", ");
  return html`<${Heading} title=${part?.name ?? job.title} below=${below}>
      ${
        isLive(job)
          ? html`<${Action} class="danger" work=${() => post(`v1/jobs/${job.id}/cancel`)}
            ...${locked}>Cancel job<//>`
          : !isRoof(job) &&
            !details?.is_part &&
            html`<button ref=${opener} aria-expanded=${tuningMore}
            onClick=${() => setTuningMore(!tuningMore)} ...${locked}>Tune more</button>`
      }
      ${
        !isRoof(job) &&
        !details?.is_part &&
        html`<${Download} class=${mayRun ? "" : "primary"} path="v1/jobs/${job.id}/log" name=${logName(job)}
          title="A log is a folder that your own TVM can build the result from."
          disabled=${!hasLog(job)}>Download log<//>`
      }
      ${mayRun && html`<a class="button primary" href=${jobLink(job.id, { tab: "apply" })}>Run the model</a>`}
    <//>
    ${tensors && html`<code class="muted">${tensors}</code>`}
    ${details && html`<${Relatives} details=${details} />`}
    ${
      tuningMore &&
      html`<${TuneMore} job=${job} takesFile=${details?.takes_file}
        close=${() => (setTuningMore(false), opener.current.focus())} />`
    }
    ${cause && html`<p class="notice bad">${cause}</p>`}
    ${
      job.waiting_for &&
      html`<p class="notice warn">This job is waiting for ${job.waiting_for}.${" "}
        ${job.waiting_for.includes("measurer") && "A measurer is the program that runs kernels on a device. "}
        ${job.waiting_for.includes("none is running") && html`Start <code>tunery worker</code>.${" "}`}
        <a href=${link("/devices")}>See the devices</a></p>`
    }
    ${
      unverified &&
      unverified !== cause &&
      html`<p class="notice warn">This result is unverified: ${unverified}</p>`
    }`;
}
