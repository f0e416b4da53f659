// How the search went: for a job, or for one of a model's functions.
import { counted, duration, percent, whole } from "../lib/format.js";
import { here } from "../lib/routing.js";
import { series } from "../lib/theme.js";
import { html } from "../lib/ui.js";
import { Card, Dot, Nothing, State, Table } from "../parts/basics.js";
import { ABOUT_KINDS, Cost, causeOf, kindOf } from "../parts/result.js";
import { Curve, Predictions } from "./charts.js";
import { isLive } from "./progress.js";

const PHASES = [
  ["search", "Search", "making and scoring candidate kernels, and training the cost model"],
  ["build", "Build", "compiling them"],
  ["measurement", "Measurement", "checking and timing them"],
  ["rest", "The rest", "loading, computing reference results, saving, and a model's final check"],
];

export const Search = ({ job, best, winner, details, trials, rules, scale, query }) =>
  html`<${Curve} trials=${trials} rules=${rules} scale=${scale} query=${query} isLive=${isLive(job)}
      winner=${winner} inherited=${details.inherited} />
    <div class="columns">
      <div class="stack">
        <${Rules} job=${job} offered=${details.rules} tried=${rules} best=${best} winner=${winner} scale=${scale}
          inherited=${details.inherited} />
        <${Failures} failures=${details.failures} />
      </div>
      <div class="stack">
        <${Predictions} rules=${rules} scale=${scale} />
        ${!job.functions && html`<${TimeSplit} job=${job} split=${details.time_split} />`}
      </div>
    </div>`;

const trialLink = (number, text) =>
  html`<a href=${here({ tab: "compare", b: number })}>${text}</a>`;

/** `tried` is in the table's order. A brief timing is only ever set beside another brief timing. */
function verdict(best, winner, tried, scale, inherited) {
  const rival = tried.find(({ rule, best: trial }) => trial && rule !== best.rule)?.best;
  const name = html`<strong>${best.rule}</strong>`;
  if (!winner) return html`Nothing was timed, so the kernel is the best guess of ${name}.`;
  if (inherited) return html`${name} holds the record, from an earlier job.`;
  if (!rival || !winner.cost) return html`${name} won, and no other rule has a timed trial.`;
  const link = trialLink(rival.number, `the best trial of ${rival.rule}`);
  if (scale.timing === "emulated") {
    return html`${name} won. Its kernel needs ${percent(winner.cost / rival.cost)} of the packets of ${link}.`;
  }
  const outcome = winner.cost < rival.cost ? "" : ", so the race decided";
  return html`${name} won the race, in which the leading kernels are timed side by side. In the brief
    timings before it, that kernel took ${duration(winner.cost)} and ${link} took ${duration(rival.cost)}${outcome}.`;
}

/** A table's columns for a trial's times. An emulator's count is the same each time. */
export const costColumns = (timing, trialOf, linked = (_, cell) => cell) => [
  [
    timing === "measured" ? "Brief timing" : "Result",
    (row) => {
      const trial = trialOf(row);
      const value = trial?.cost ?? (timing !== "measured" && trial?.raced);
      return value && linked(trial.number, html`<${Cost} value=${value} timing=${timing} />`);
    },
    "number",
  ],
  timing === "measured" && [
    "In the race",
    (row) => html`<${Cost} value=${trialOf(row)?.raced} timing=${timing} />`,
    "number",
  ],
];

/** Why there is no rule to show. */
function idleness(job, part) {
  if (part?.state === "guessed") return "It got no trial, and has the compiler's first guess.";
  if (part?.rule) return "This job ran no trial for it.";
  if (!isLive(job)) return "The job ended before any rule was tried.";
  if (part) return "This function has not had its turn yet.";
  return job.state === "queued"
    ? "The job has not started yet."
    : "The first trials are under way.";
}

function Rules({ job, offered, tried, best, winner, scale, inherited }) {
  const rank = ({ best }) => (best?.isWinner ? 0 : (best?.cost ?? Number.MAX_VALUE));
  const winnerFirst = tried
    .map((each) => (winner?.number && winner.rule === each.rule ? { ...each, best: winner } : each))
    .sort((a, b) => rank(a) - rank(b));
  const others = offered.filter(({ rule }) => !tried.some((each) => each.rule === rule));
  const columns = [
    [
      "Rule",
      ({ rule, colour, best }) => html`<${Dot} colour=${colour} />${rule}${" "}
        ${best?.isWinner && html`<span class="chip good">winner</span>`}`,
    ],
    ["Trials", ({ count }) => whole(count), "number"],
    ["Failed", ({ count, timed }) => whole(count - timed.length), "number"],
    ...costColumns(scale.timing, ({ best }) => best, trialLink),
  ];
  const untried = [
    ["Rule", ({ rule }) => rule, "tight"],
    [
      "Why",
      ({ declined }) =>
        html`<span class="muted">${declined ? `It does not apply: ${declined}` : isLive(job) ? "It applies, and has not had a trial yet." : "It applies, but the search did not get to it."}</span>`,
    ],
  ];
  return html`<${Card} title="Rules"
    note="A rule is a family of kernels, and a trial builds, checks and times one kernel from it.">
    ${
      best?.rule &&
      html`<p>${verdict(best, winner, winnerFirst, scale, inherited)}</p>
        <p>The kernel is a <strong>${kindOf(best)}</strong>. ${ABOUT_KINDS[kindOf(best)]}</p>`
    }
    ${tried.length > 0 && html`<${Table} columns=${columns} rows=${winnerFirst} folds=${false} />`}
    ${
      others.length > 0 &&
      html`<details>
        <summary>${counted(others.length, "rule")} had no trial</summary>
        <${Table} columns=${untried} rows=${others} folds=${false} />
      </details>`
    }
    ${!tried.length && !offered.length && html`<${Nothing}>${idleness(job, job.functions && best)}<//>`}
  <//>`;
}

export function TimeSplit({ job, split }) {
  if (!split) {
    return html`<${Card}
      title="Where the time went"><${Nothing}>No time has been counted for this job.<//><//>`;
  }
  const phased = Object.values(split).reduce((sum, seconds) => sum + seconds);
  const total = Math.max(phased, job.seconds_used);
  const phases = PHASES.map(([key, title, meaning], place) => ({
    title,
    meaning,
    seconds: split[key] ?? total - phased,
    colour: key in split ? series(5 - place) : "edge",
  }));
  const columns = [
    [
      "Phase",
      (phase) =>
        html`<${Dot} colour=${phase.colour} />${phase.title}<small>${phase.meaning}</small>`,
    ],
    ["Time", ({ seconds }) => duration(seconds), "number"],
    ["Share", ({ seconds }) => percent(seconds / total), "number"],
  ];
  return html`<${Card} title="Where the time went"
    note="A device on another machine counts only for the time that the search had to wait for it.">
    <div class="meter thick" aria-hidden="true">
      ${phases.map(
        ({ seconds, colour }) => html`<span
        style=${{ flex: `${seconds / total}`, background: `var(--${colour})` }}></span>`,
      )}
    </div>
    <${Table} columns=${columns} rows=${phases} folds=${false} />
  <//>`;
}

export function Failures({ failures, linked = true }) {
  const first = (number) =>
    number && linked && html`; the first is ${trialLink(number, `trial ${number}`)}`;
  const columns = [
    ["Outcome", ({ status }) => html`<${State} state=${status} />`, "tight"],
    [
      "Cause",
      (group) => html`${causeOf(group)}
      <small>From ${group.rules.toSorted().join(", ")}${first(group.first)}</small>`,
    ],
    ["Trials", ({ count }) => whole(count), "number"],
  ];
  return html`<${Card} title="Failures">
    ${
      failures.length
        ? html`<${Table} columns=${columns} rows=${failures}
      folds=${false} />`
        : html`<${Nothing}>No trial has failed.<//>`
    }
  <//>`;
}
