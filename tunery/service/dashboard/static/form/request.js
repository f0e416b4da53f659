// One description of a submission, from which both the call and its curl command are made.
import { access, post, refusal } from "../lib/api.js";
import { withQuery } from "../lib/routing.js";

const JSON_TYPE = "application/json";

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
  type: "application/octet-stream",
  file,
  name: file?.name ?? "model.onnx",
});

export async function readable(file) {
  if (!file) throw refusal("file", "Choose a file.");
  await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => {
      throw refusal("file", "It has changed or gone since you chose it. Choose it again.");
    });
  return file;
}

/** Whether it is what tvm.ir.save_json gives, and not a workload with an `op`. */
export async function isBareTir(file) {
  checkSize(file, access.get().max_request_bytes);
  try {
    return "nodes" in JSON.parse(await file.text());
  } catch (error) {
    const hint = "Send the output of tvm.ir.save_json; for TVMScript, use tunery tune.";
    throw refusal("file", `It is not a JSON object in UTF-8 (${error.message}). ${hint}`);
  }
}

function checkSize(file, limit) {
  if (file.size > limit)
    throw refusal("file", `It is larger than the limit of ${limit / 2 ** 20} MiB.`);
}

export async function send({ path, type, before, file, after }) {
  if (!before) checkSize(file, access.get().max_model_bytes);
  return post(path, before ? before + (file ? (await file.text()) + after : "") : file, type);
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curlOf({ path, type, before, name, after }) {
  const lines = [
    `curl ${quoted(new URL(path, location).href)}`,
    `-H ${quoted(`Content-Type: ${type}`)}`,
  ];
  if (access.get().has_token) lines.push('-H "Authorization: Bearer $TUNERY_TOKEN"');
  if (!name) return [...lines, `-d ${quoted(before)}`].join(" \\\n  ");
  const curl = [...lines, "--data-binary @-"].join(" \\\n  ");
  if (!before) return `${curl} < ${quoted(name)}`;
  return `{ printf %s ${quoted(before)}; cat < ${quoted(name)}; echo ${quoted(after)}; } |\n${curl}`;
}
