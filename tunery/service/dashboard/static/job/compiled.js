// A tuned model as a folder that ONNX Runtime runs.
import { checkSize, readable, uploadInputs } from "../form/request.js";
import { access, download } from "../lib/api.js";
import { withQuery } from "../lib/routing.js";
import { html, useState } from "../lib/ui.js";
import { Action, Card, zipName } from "../parts/basics.js";
import { Code } from "../parts/code.js";
import { Field } from "../parts/field.js";
import { logName } from "./kernel.js";

const SNIPPET = `import onnxruntime

options = onnxruntime.SessionOptions()
options.register_custom_ops_library("compiled/kernels.so")
session = onnxruntime.InferenceSession("compiled/model.onnx", options)`;

export function Compiled({ job }) {
  const [[file, setFile], [examples, setExamples]] = [useState(), useState([])];
  const name = zipName(logName(job, "model"));
  async function work() {
    const body = await readable(file);
    checkSize(file, access.get().max_model_bytes, "file");
    const path = withQuery("v1/compile", { job: job.id, inputs: await uploadInputs(examples) });
    await download(path, name, body);
  }
  return html`<${Card} title="Run it in ONNX Runtime">
    <p>The server does not keep your model's weights, so choose its file again. Compiling and checking
      it takes a minute or two. The result needs only onnxruntime.</p>
    <${Field} label="The model's ONNX file" type="file" accept=".onnx" onChange=${setFile} />
    <${Field} label="Example inputs" type="file" accept=".npz" multiple onChange=${setExamples}
      hint="The result is checked on these. They are needed only if the job lowered precisions." />
    <${Action} class="primary" work=${work}>Download the compiled model<//>
    <${Code} title="Unpack the model" kind="sh" text="python3 -m zipfile -e ${name} compiled" wraps />
    <${Code} title="Open it in Python" kind="py" text=${SNIPPET} />
  <//>`;
}
