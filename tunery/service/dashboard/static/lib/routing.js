// A view's address is in the fragment, so the dashboard also works under a proxy's prefix.
import { shared } from "./ui.js";

function read() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return { path: path || "/", query: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export const route = shared(read());
addEventListener("hashchange", () => route.set(read()));

/** Leaves out empty values. */
export function withQuery(path, query = {}) {
  const given = Object.entries(query)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => (value ?? "") !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const link = (path, query) => `#${withQuery(path, query)}`;
export const jobLink = (id, query) => link(`/jobs/${id}`, query);
export const here = (changes) => link(route.get().path, { ...route.get().query, ...changes });

/** For filters: the Back button should not step through each keystroke. */
export function amend(changes) {
  history.replaceState(null, "", here(changes));
  route.set({ ...read(), amended: true });
}

/** A list's filter, which also goes back to the first page. */
export const filterBy = (name) => (value) => amend({ [name]: value, before: null });
