import { BYTES_TYPE } from "../form/request.js";
import { post } from "../lib/api.js";
import { useAction } from "../lib/loading.js";
import { jobLink, withQuery } from "../lib/routing.js";
import { html, useEffect, useRef, useState } from "../lib/ui.js";
import { Field, typedNumber } from "../parts/field.js";
import { useModelFile } from "./model-file.js";

const ABOUT_THE_FILE =
  "With the file, the new job ends by comparing the built model with it. Without it, there is no comparison.";

export function TuneMore({ job, takesFile, close }) {
  const [seconds, setSeconds] = useState(job.functions ? "300" : "60");
  const [trials, setTrials] = useState("");
  const { run, busy, error } = useAction();
  const model = useModelFile(job);
  const problems = model.problemsIn(error, ["seconds", "trials"]);
  const form = useRef();
  useEffect(() => form.current.elements[0].focus(), []);
  async function queue(budget) {
    if (!model.file) return post(`v1/jobs/${job.id}/more`, JSON.stringify(budget));
    const [query, body] = await model.upload();
    return post(withQuery(`v1/models/${job.id}/more`, { ...budget, ...query }), body, BYTES_TYPE);
  }
  async function submit() {
    const { id } = await queue({ seconds: typedNumber(seconds), trials: typedNumber(trials) });
    location.hash = jobLink(id);
  }
  return html`<form ref=${form} class="card" aria-label="Tune more"
    onSubmit=${(event) => (event.preventDefault(), run(submit))}
      onKeyDown=${({ key }) => key === "Escape" && close()}>
    <p>A new job${job.functions && " for the whole model"} goes on from this job's trials. It stops when either budget is used up.</p>
    <div class="fields">
      <${Field} label="Seconds" inputmode="decimal" value=${seconds} onChange=${setSeconds}
        problem=${problems.seconds} />
      <${Field} label="Trials" inputmode="numeric" placeholder="no limit" value=${trials}
        onChange=${setTrials} problem=${problems.trials} />
    </div>
    ${takesFile && model.fields(problems, ABOUT_THE_FILE)}
    ${problems.rest && html`<p class="notice bad" role="alert">${problems.rest}</p>`}
    <div class="row"><button class="primary" aria-busy=${busy}>${busy ? "Starting…" : "Start"}</button></div>
  </form>`;
}
