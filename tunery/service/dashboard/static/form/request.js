// One description of a submission, from which both the call and its curl command are made.
import { access, post, refusal } from "../lib/api.js";
import { withQuery } from "../lib/routing.js";

const JSON_TYPE = "application/json";
export const BYTES_TYPE = "application/octet-stream";

export const operatorRequest = (workload, options) => ({
  path: "v1/jobs",
  type: JSON_TYPE,
  before: JSON.stringify({ workload, ...options }),
});

/** The file goes in as it is: JavaScript would round the 64-bit integers in it. */
export function tirRequest(file, isBare, options) {
  const start = `${JSON.stringify(options).slice(0, -1)},"workload":`;
  const [before, after] = isBare ? [`${start}{"op":"tir","module":`, "}}"] : [start, "}"];
  return {
    path: "v1/jobs",
    type: JSON_TYPE,
    before,
    file,
    name: file?.name ?? "function.json",
    after,
  };
}

export const modelRequest = (file, options) => ({
  path: withQuery("v1/models", { name: file?.name, ...options }),
  type: BYTES_TYPE,
  file,
  name: file?.name ?? "model.onnx",
});

/** The ids under which the server keeps a model's files of inputs. It takes few at a time. */
export async function uploadInputs([file, ...others] = []) {
  if (!file) return [];
  checkSize(file, access.get().max_model_bytes, "inputs");
  const { id } = await post("v1/inputs", await readable(file, "inputs"), BYTES_TYPE);
  return [id, ...(await uploadInputs(others))];
}

export async function readable(file, field = "file") {
  if (!file) throw refusal(field, "Choose a file.");
  await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => {
      throw refusal(field, "The file has changed or gone since you chose it. Choose it again.");
    });
  return file;
}

/** Whether it is what tvm.ir.save_json gives, and not a workload with an `op`. */
export async function isBareTir(file) {
  checkSize(file, access.get().max_request_bytes);
  const saved = await file
    .text()
    .then(JSON.parse)
    .catch(() => null);
  if (saved?.nodes || saved?.op) return !!saved.nodes;
  const elsewhere = /\.onnx$/i.test(file.name)
    ? "For a model, choose the tab ONNX model."
    : "For TVMScript, use tunery tune.";
  throw refusal("file", `The file is not the JSON that tvm.ir.save_json gives. ${elsewhere}`);
}

export function checkSize(file, limit, field = "file") {
  if (file.size > limit)
    throw refusal(field, `The file is larger than the limit of ${limit / 2 ** 20} MiB.`);
}

export async function send({ path, type, before, file, after }) {
  if (!before) checkSize(file, access.get().max_model_bytes);
  return post(path, before ? before + (file ? (await file.text()) + after : "") : file, type);
}

/** For a call that takes a model's file as its body: `[query, body]`. */
export async function modelAndExamples(file, examples) {
  checkSize(await readable(file), access.get().max_model_bytes);
  return [{ inputs: await uploadInputs(examples) }, file];
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** A command of the command line, as it is run against this server. */
export const withServer = (command) => `${command} --server ${quoted(new URL(".", location).href)}`;

/** With files of `inputs`, a loop first uploads those and keeps their ids. */
export function curlOf(request, inputs) {
  if (!inputs?.length) return command(request);
  const files = inputs.map(({ name }) => quoted(name)).join(" ");
  const upload = command({ path: "v1/inputs", type: BYTES_TYPE }, "", '"$file"');
  const keep = `ids="$ids&inputs=$(${upload} | cut -d '"' -f 4)"`;
  return `ids=\nfor file in ${files}; do\n  ${keep}\ndone\n${command(request, '"$ids"')}`;
}

function command({ path, type, before, name, after }, suffix = "", file = name && quoted(name)) {
  const lines = [
    `curl ${quoted(new URL(path, location).href)}${suffix}`,
    `-H ${quoted(`Content-Type: ${type}`)}`,
  ];
  if (access.get().has_token) lines.push('-H "Authorization: Bearer $TUNERY_TOKEN"');
  if (!file) return [...lines, `-d ${quoted(before)}`].join(" \\\n  ");
  const curl = [...lines, "--data-binary @-"].join(" \\\n  ");
  if (!before) return `${curl} < ${file}`;
  return `{ printf %s ${quoted(before)}; cat < ${file}; echo ${quoted(after)}; } |\n${curl}`;
}
