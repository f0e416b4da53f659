// The fields with which a user gives a tuned model's file again, since the server does not keep it.
import { modelAndExamples } from "../form/request.js";
import { html, useState } from "../lib/ui.js";
import { Field, problemsOf } from "../parts/field.js";

/** `upload` gives `[query, body]`, and `fields(error, hint)` the fields with their problems. */
export function useModelFile(job) {
  const [[file, setFile], [examples, setExamples]] = [useState(), useState([])];
  const aliases = { body: "file", dim: "file", [job.compiled?.name ?? job.workload.name]: "file" };
  const problemsIn = (error, others = []) =>
    problemsOf(error, ["file", "inputs", ...others], aliases);
  const aboutExamples = job.workload.precision
    ? "Choose real examples as .npz files. They judge the error of the lowered precisions."
    : "The result is checked on these .npz files. Without any, the inputs are random.";
  const fields = (problems, hint) =>
    html`<div class="fields few">
      <${Field} label="The model's ONNX file" type="file" accept=".onnx" onChange=${setFile}
        hint=${hint} problem=${problems.file} />
      <${Field} label="Example inputs" type="file" accept=".npz" multiple onChange=${setExamples}
        hint=${aboutExamples} problem=${problems.inputs} />
    </div>`;
  return { file, fields, problemsIn, upload: () => modelAndExamples(file, examples) };
}
