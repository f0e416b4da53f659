import { shared } from "./ui.js";

const TOKEN = "tunery.token";
const PASSING = [502, 503, 504];

export const reachable = shared(true);
/** What the server lets this browser do. Null until it has said. */
export const access = shared(null);

export class Refusal extends Error {
  /** `problems` are as the API gives them. A passing refusal is worth trying again. */
  constructor(problems, passing = false) {
    super(problems.map(({ cause }) => cause).join("\n"));
    Object.assign(this, { problems, passing });
  }
}

export const refusal = (field, cause, passing) => new Refusal([{ field, cause }], passing);

async function call(path, read, { token = localStorage.getItem(TOKEN), ...options } = {}) {
  // A header holds bytes, and the server compares those of the token's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token));
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${bytes}` }) };
  let response, content;
  try {
    response = await fetch(path, { ...options, headers });
    content = await (response.ok ? read(response) : response.json().catch(() => ({})));
  } catch (error) {
    if (options.signal?.aborted) throw error;
    reachable.set(false);
    throw refusal(null, "The server does not answer.", true);
  }
  const passing = PASSING.includes(response.status);
  reachable.set(!passing);
  if (response.ok) return content;
  if (response.status === 401) access.set({ ...access.get(), rights: "none", has_token: true });
  const unexplained = [{ field: null, cause: `The server answered ${response.status}.` }];
  throw new Refusal(content.errors ?? unexplained, passing);
}

export const get = (path, options) => call(path, (response) => response.json(), options);

export const post = (path, body, type = "application/json") =>
  get(path, { method: "POST", body, headers: { "Content-Type": type } });

/** Through a script, since a link cannot carry the token. Gives the answer's headers. */
export async function download(path, name, body) {
  const read = async (response) => [await response.blob(), response.headers];
  const [content, headers] = await call(path, read, body && { method: "POST", body });
  const href = URL.createObjectURL(content);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return headers;
}

export async function signIn(token) {
  const granted = await get("dashboard/access", { token });
  if (granted.rights === "none") throw refusal("token", "The server has no such token.");
  localStorage.setItem(TOKEN, token);
  access.set(granted);
}

export function signOut() {
  localStorage.removeItem(TOKEN);
  access.set({ ...access.get(), rights: "none" });
}

export const useMayWrite = () => access.use().rights === "write";
