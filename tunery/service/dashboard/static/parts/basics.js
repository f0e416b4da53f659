import { download } from "../lib/api.js";
import { ago, percent, slug, words } from "../lib/format.js";
import { useAction } from "../lib/loading.js";
import { here } from "../lib/routing.js";
import { html, useEffect } from "../lib/ui.js";

const TONES = {
  good: ["succeeded", "ready", "tuned", "reused", "ok"],
  bad: ["failed", "unreachable", "offline", "build_failed", "crashed", "timed_out", "wrong"],
  warn: ["queued", "set_aside", "waiting", "silent"],
  busy: ["running", "tuning", "busy"],
};

export function State({ state }) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "";
  return html`<span class="chip ${tone}">${words(state)}</span>`;
}

export function Heading({ title, below, children }) {
  useEffect(() => void (document.title = `${title} · Tunery`), [title]);
  return html`<div class="row spread">
    <div><h1>${title}</h1>${below && html`<div class="row muted">${below}</div>`}</div>
    <div class="row">${children}</div>
  </div>`;
}

export const Card = ({ title, aside, note, children }) =>
  html`<section class="card" aria-label=${title}>
    ${title && html`<div class="row spread"><h2>${title}</h2>${aside}</div>`}
    ${children}
    ${note && html`<small>${note}</small>`}
  </section>`;

export const Failure = ({ error }) =>
  error && html`<p class="notice bad" role="alert">${error.message}</p>`;

/** In the place of what has yet to come. */
export const Pending = ({ error, children = "Loading…" }) =>
  error
    ? html`<${Failure} error=${error} />`
    : html`<p class="muted" role="status">${children}</p>`;

export const Nothing = ({ children }) => html`<p class="muted">${children}</p>`;

export const Meter = ({ share, label }) =>
  html`<div class="meter" role="img" aria-label="${label}: ${percent(share)}">
    <span style=${{ width: `${Math.min(1, share) * 100}%` }}></span>
  </div>`;

export const Dot = ({ colour }) =>
  html`<span class="dot" style=${{ background: `var(--${colour})` }}></span>`;

export const Ago = ({ time, now }) =>
  html`<time datetime=${time} title=${new Date(time).toLocaleString()}>${ago(time, now)}</time>`;

/** Each is `[name, value, remark]`, or false to be left out. */
export const Stats = ({ stats }) =>
  html`<dl class="stats">
    ${stats.filter(Boolean).map(
      ([name, value, remark]) =>
        html`<div class="card" key=${name}>
          <dt>${name}</dt><dd>${value}</dd><dd><small>${remark}</small></dd>
        </div>`,
    )}
  </dl>`;

/** Each column is `[title, cell of a row, class]`, or false. On a phone a row folds into a block. */
export function Table({ columns: given, rows, rowKey, rowClass, folds = true }) {
  const columns = given.filter(Boolean);
  return html`<table class=${folds ? "folding" : ""}>
    <thead>
      <tr>${columns.map(([title, , kind]) => html`<th scope="col" class=${kind}>${title}</th>`)}</tr>
    </thead>
    <tbody>
      ${rows.map(
        (row) =>
          html`<tr key=${rowKey?.(row)} class=${rowClass?.(row)}>
            ${columns.map(
              ([title, cell, kind]) =>
                html`<td class=${kind} data-title=${title}>${cell(row)}</td>`,
            )}
          </tr>`,
      )}
    </tbody>
  </table>`;
}

/** Each tab is `[address, title, is current]`. */
export const Tabs = ({ label, tabs }) =>
  html`<nav class="tabs" aria-label=${label}>
    ${tabs.map(
      ([href, title, current]) =>
        html`<a href=${href} aria-current=${current ? "page" : null}>${title}</a>`,
    )}
  </nav>`;

export const Pager = ({ before, next }) =>
  (before || next) &&
  html`<nav class="row" aria-label="Pages">
    ${before && html`<a class="button" href=${here({ before: null })}>Newest</a>`}
    ${next && html`<a class="button" href=${here({ before: next })}>Older</a>`}
  </nav>`;

export function Action({ work, children, ...rest }) {
  const { run, busy, error } = useAction();
  return html`<button type="button" aria-busy=${busy} onClick=${() => run(work)} ...${rest}>
      ${children}${busy && "…"}
    </button>
    ${error && html`<small class="problem" role="alert">${error.message}</small>`}`;
}

export const zipName = (name) => `${slug(name)}.zip`;

export const Download = ({ path, name, ...rest }) =>
  html`<${Action} work=${() => download(path, zipName(name))} ...${rest} />`;
