// From a job to a result that runs on the user's machine.
import { download, useMayWrite } from "../lib/api.js";
import { useAction } from "../lib/loading.js";
import { withQuery } from "../lib/routing.js";
import { html, useEffect, useRef } from "../lib/ui.js";
import { Card, Download, Nothing, zipName } from "../parts/basics.js";
import { Code } from "../parts/code.js";
import { logName } from "./kernel.js";
import { useModelFile } from "./model-file.js";
import { hasLog } from "./progress.js";

export function Apply({ job, details }) {
  if (job.comparison?.outcome === "failed") {
    return html`<${Card}><p class="notice bad">This model failed its check, so its log refuses to build it.</p><//>`;
  }
  if (!hasLog(job)) return html`<${Card}><${Nothing}>This job has no result to apply.<//><//>`;
  const { compiled_snippet: compiled, snippet, is_part: isPart } = details;
  return html`${compiled && html`<${ForOnnxRuntime} job=${job} snippet=${compiled} />`}
    ${!isPart && html`<${ForTvm} job=${job} snippet=${snippet} />`}`;
}

function ForOnnxRuntime({ job, snippet }) {
  const { run, busy, error } = useAction();
  const [model, mayWrite] = [useModelFile(job), useMayWrite()];
  const problems = model.problemsIn(error);
  const name = zipName(`tunery-model ${job.compiled?.name ?? job.workload.name}`);
  // The comparison may fill the screen above it.
  const top = useRef();
  useEffect(() => top.current.scrollIntoView({ block: "center" }), []);
  async function work() {
    const [query, body] = await model.upload();
    await download(withQuery("v1/compile", { job: job.id, ...query }), name, body);
  }
  return html`<${Card} title="Run it in ONNX Runtime">
    <p ref=${top}>The result is the folder that <code>tunery compile</code> writes, and it needs only onnxruntime.
      Compiling and checking it takes a minute or two.</p>
    ${model.fields(problems, "The server does not keep your model's weights, so choose its file again.")}
    ${problems.rest && html`<p class="notice bad" role="alert">${problems.rest}</p>`}
    <div class="row">
      <button type="button" class="primary" disabled=${!mayWrite} aria-busy=${busy}
        onClick=${() => run(work)}>${busy ? "Compiling…" : "Download the compiled model"}</button>
      ${!mayWrite && html`<small>Your token may only read.</small>`}
    </div>
    <${Code} title="Unpack the model" kind="sh" text="python3 -m zipfile -e ${name} compiled" wraps />
    <${Code} title="Run it from Python" kind="py" text=${snippet} />
  <//>`;
}

function ForTvm({ job, snippet }) {
  const [path, name] = [`v1/jobs/${job.id}`, logName(job)];
  return html`<${Card} title="Apply the log with stock TVM">
    <p>A log is a folder with the best kernels, and with scripts that build them. It needs TVM, but not Tunery.</p>
    <div class="row">
      <${Download} class="primary" path="${path}/log" name=${name}>Download the log<//>
      <${Download} path="${path}/log?top=10" name=${logName(job, "top10")}>Download it with the ten best kernels<//>
      ${
        !job.functions &&
        html`<${Download} path="${path}/kernel" name=${logName(job, "kernel")}>Download the kernel's files<//>`
      }
    </div>
    <${Code} title="Unpack it" kind="sh" text="python3 -m zipfile -e ${zipName(name)} log" wraps />
    ${
      snippet
        ? html`<${Code} title="Then run this in Python" kind="py" text=${snippet} />`
        : html`<p>This model came from PyTorch, so the program that submitted it builds it, with
          ${" "}<code>torch.compile</code> or <code>Client.compile</code>.</p>`
    }
  <//>`;
}
