import { useDraft } from "../form/draft.js";
import { OperatorFields, fieldsOf, typedValues, workloadOf } from "../form/operator.js";
import { PRESETS, PRESET_KINDS } from "../form/presets.js";
import {
  curlOf,
  isBareTir,
  modelAndExamples,
  modelRequest,
  operatorRequest,
  readable,
  send,
  tirRequest,
  uploadInputs,
} from "../form/request.js";
import { TargetChoice, targetsOf } from "../form/targets.js";
import { Refusal, download, refusal, useMayWrite } from "../lib/api.js";
import { LIVE, ONCE, useAction, usePolled } from "../lib/loading.js";
import { amend, here, jobLink, withQuery } from "../lib/routing.js";
import { html, useEffect, useRef } from "../lib/ui.js";
import { Card, Heading, Pending, Tabs, zipName } from "../parts/basics.js";
import { Code } from "../parts/code.js";
import { Field, problemsOf, typedNumber } from "../parts/field.js";

const SOURCES = { operator: "Operator", tir: "TIR function", onnx: "ONNX model" };
const MODEL_SECONDS = 300;
const BUDGET = [
  ["seconds", "Seconds", "How long to tune. Time in the queue does not count."],
  [
    "trials",
    "Trials",
    "How many kernels to try. With 0, you get the best predicted kernel at once, untimed.",
    "no limit",
  ],
  ["seed", "Seed", "The start of the search's random choices.", "0"],
  ["priority", "Priority", "Jobs with a higher priority run first.", "0"],
];

/** A problem of the whole workload, such as its size, is about each of its fields. */
const isAbout = (field, name) => `${field}.`.startsWith(`${name}.`) || name.startsWith(`${field}.`);

export function NewJob({ query }) {
  const { data, error } = usePolled("v1/operators", ONCE);
  return html`<${Heading} title="New job" />
    ${
      data
        ? html`<${Form} operators=${data.operators} query=${query} />`
        : html`<${Pending}
      error=${error} />`
    }`;
}

function Form({ operators, query }) {
  const source = Object.hasOwn(SOURCES, query.source) ? query.source : "operator";
  const operator = operators.find(({ op }) => op === query.op) ?? operators[0];
  const targets = targetsOf(usePolled("dashboard/fleet", 3 * LIVE).data);
  const [values, changeAll] = useDraft();
  const { run, busy, error, setError } = useAction();
  /** A problem goes when its field, which is `about`, is changed. */
  function change(name, value, about = name) {
    changeAll({ [name]: value });
    const left = error?.problems?.filter(({ field }) => field && !isAbout(field, about));
    setError(left?.length ? new Refusal(left) : undefined);
  }
  // Each operator keeps what was typed for it.
  const fields = values[operator.op] ?? typedValues(operator.example);
  const { file } = values;
  useEffect(() => changeAll({ file: null, inputs: null }), [source]);
  useEffect(() => setError(undefined), [source, operator]);

  const target = targets.find(({ kind }) => kind === values.kind)?.target ?? values.target ?? "";
  const options = {
    target,
    strict: values.strict || undefined,
    ...Object.fromEntries(BUDGET.map(([name]) => [name, typedNumber(values[name])])),
  };
  const requestOf = (file, isBare, inputs) =>
    ({
      operator: () => operatorRequest(workloadOf(operator, fields), options),
      tir: () => tirRequest(file, isBare, options),
      onnx: () =>
        modelRequest(file, {
          ...options,
          dim: values.dim,
          prepack: values.prepack ? null : false,
          retune: values.retune || null,
          check: values.check ? null : false,
          max_error: values.check ? typedNumber(values.max_error) : null,
          inputs,
        }),
    })[source]();

  async function submit() {
    if (!target.trim()) throw refusal("target", "Name a target, or choose one of those above.");
    // Choosing the same file again, once it has been mended, sends no event.
    const latest =
      source === "operator" ? null : await readable(form.current.elements.file.files[0]);
    const inputs = await uploadInputs(form.current.elements.inputs?.files);
    const isBare = source === "tir" && (await isBareTir(latest));
    const job = await send(requestOf(latest, isBare, inputs));
    location.hash = jobLink(job.id);
  }
  /** The server answers when it has the result. The page then goes to the job of a part. */
  async function compile() {
    const { elements } = form.current;
    const [query, body] = await modelAndExamples(elements.file.files[0], elements.inputs?.files);
    const { trials, seconds = trials === undefined ? MODEL_SECONDS : undefined } = options;
    const asked = { ...query, name: body.name, dim: values.dim, trials, seconds };
    const name = zipName(`tunery-model ${body.name}`);
    const id = (await download(withQuery("v1/compile", asked), name, body)).get("Tunery-Job");
    if (!id) throw refusal("file", "None of it could be compiled. The download's report says why.");
    location.hash = jobLink(id, { tab: "apply" });
  }
  const ofTheFile = ["body", "workload", "name", file?.name].filter(Boolean);
  const own =
    source === "operator"
      ? [...fieldsOf(operator).map(([name]) => `workload.${name}`), "workload"]
      : ["file"];
  const common = ["target", "dim", "inputs", "max_error", "prepack"];
  const problems = problemsOf(
    error,
    [...common, ...BUDGET.map(([name]) => name), ...own],
    source === "operator" ? {} : Object.fromEntries(ofTheFile.map((name) => [name, "file"])),
  );
  const form = useRef();
  useEffect(() => form.current.querySelector('[aria-invalid="true"]')?.focus(), [busy]);

  const field = (name, label, rest) =>
    html`<${Field} key=${name} label=${label} value=${values[name]} problem=${problems[name]}
      onChange=${(value) => change(name, value)} ...${rest} />`;
  function choosePreset(name) {
    // A target that a preset chose goes with that preset. One that the user chose stays.
    const kind = PRESET_KINDS[name] ?? (values.kind === values.presetKind ? "cpu" : values.kind);
    changeAll({
      [PRESETS[name].op]: typedValues(PRESETS[name]),
      kind,
      presetKind: PRESET_KINDS[name],
    });
    setError(undefined);
    amend({ op: PRESETS[name].op });
  }
  async function chooseFile(file) {
    changeAll({ file });
    setError(undefined);
    // What is wrong with it is said on submitting.
    if (source === "tir") changeAll({ isBare: await isBareTir(file).catch(() => true) });
  }
  const fileField = (label, hint) =>
    field(source, label, {
      type: "file",
      name: "file",
      problem: problems.file,
      onChange: chooseFile,
      hint,
    });
  const preset = Object.keys(PRESETS).find(
    (name) => JSON.stringify(typedValues(PRESETS[name])) === JSON.stringify(fields),
  );
  const workloads = {
    operator: html`<div class="fields few">
        <${Field} label="Operator" value=${operator.op} options=${operators.map(({ op }) => [op])}
          hint=${operator.description.split("\n")[0]} onChange=${(op) => amend({ op })} />
        <${Field} label="Preset" value=${preset} onChange=${(name) => name && choosePreset(name)}
          options=${[["", "None"], ...Object.keys(PRESETS).map((name) => [name])]} />
      </div>
      <${OperatorFields} operator=${operator} values=${fields} problems=${problems}
        change=${(name, value) => change(operator.op, { ...fields, [name]: value }, `workload.${name}`)} />
      ${problems.workload && html`<p class="notice bad" role="alert">${problems.workload}</p>`}`,
    tir: fileField(
      "TIR file",
      "Choose a file with the output of tvm.ir.save_json, for one function with static shapes.",
    ),
    onnx: html`${fileField("ONNX file", "Its weights are kept only for the final check, and deleted when the job ends.")}
      <div class="fields few">
        ${field("dim", "Dynamic dimensions", { placeholder: "batch=1, sequence=1..512", hint: "Give each a size, or a range of sizes." })}
        ${field("prepack", "Pack weights ahead", { type: "checkbox", hint: "The weights are rearranged once, when the model is built. Turn this off to build with TVM's own compile_relax." })}
        ${field("retune", "Tune again", { type: "checkbox", hint: "Also search for the functions that an earlier job has tuned." })}
        ${field("check", "Compare with ONNX Runtime", { type: "checkbox", hint: "The job ends by building the model and running both." })}
        ${values.check && field("inputs", "Inputs to compare on", { type: "file", name: "inputs", multiple: true, hint: "Choose an .npz file for each example. Without any, the inputs are random." })}
        ${values.check && field("max_error", "Largest relative error", { placeholder: "none", hint: "Such as 0.05. Layers may then take lower precisions. It needs at least four real examples." })}
      </div>`,
  };
  const mayWrite = useMayWrite();
  const usualSeconds = values.trials?.trim() ? "no limit" : source === "onnx" ? MODEL_SECONDS : 60;
  return html`<form ref=${form} class="columns lopsided" novalidate
    onSubmit=${(event) => (event.preventDefault(), run(submit))}>
    <div class="stack">
      <${Card} title="Workload">
        <${Tabs} label="Kind of workload"
          tabs=${Object.entries(SOURCES).map(([key, title]) => [here({ source: key }), title, key === source])} />
        ${workloads[source]}
      <//>
      <${Card} title="Target">
        <${TargetChoice} targets=${targets} values=${values} problem=${problems.target}
          change=${(name, value) => change(name, value, "target")} />
      <//>
    </div>
    <div class="stack sticky">
      <${Card} title="Budget">
        <div class="fields few">
          ${BUDGET.map(([name, label, hint, placeholder = usualSeconds]) => field(name, label, { hint, placeholder }))}
        </div>
        ${field("strict", "Strict tolerance", { type: "checkbox", hint: "Forbid kernels whose rounding errors are larger than usual." })}
        ${problems.rest && html`<p class="notice bad" role="alert">${problems.rest}</p>`}
        <button class="primary" disabled=${!mayWrite}
          aria-busy=${busy}>${busy ? "Working…" : "Submit job"}</button>
        ${
          source === "onnx" &&
          values.kind === "cpu" &&
          html`<button type="button" disabled=${!mayWrite || busy} onClick=${() => run(compile)}>Compile it in parts</button>
            <small>Use this for a model whose operators Tunery refuses. They stay with ONNX Runtime, and the rest is tuned. Keep the page open until the result is downloaded.</small>`
        }
        ${!mayWrite && html`<small>Your token may only read.</small>`}
      <//>
      <${Code} title="The same request with curl" kind="sh"
        text=${curlOf(requestOf(file, values.isBare), values.check && values.inputs)} wraps />
    </div>
  </form>`;
}
