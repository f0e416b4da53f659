// How the search went: for a job, or for one of a model's functions.
import { duration, figure, percent, times, whole } from "../lib/format.js";
import { here } from "../lib/routing.js";
import { series } from "../lib/theme.js";
import { html } from "../lib/ui.js";
import { Card, Dot, Nothing, State, Table } from "../parts/basics.js";
import { Cost } from "../parts/result.js";
import { Curve, Predictions } from "./charts.js";

const PHASES = [
  ["search", "Search", "scheduling and scoring candidates, and training the model"],
  ["build", "Build", "compiling them"],
  ["measurement", "Measurement", "checking and timing them"],
  ["rest", "The rest", "loading, the reference results, the store"],
];

export const Search = ({ job, best, details, trials, rules, scale, query, isLive }) =>
  html`<${Curve} trials=${trials} rules=${rules} scale=${scale} query=${query} isLive=${isLive}
      inherited=${details.inherited} />
    <div class="columns">
      <div class="stack">
        <${Rules} offered=${details.rules} tried=${rules} best=${best} scale=${scale}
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

function verdict(best, tried, scale, inherited) {
  const own = tried.find(({ rule }) => rule === best.rule)?.best;
  const rival = tried.find(({ rule, best: trial }) => trial && rule !== best.rule);
  const name = html`<strong>${best.rule}</strong>`;
  if (best.timing === "none") return html`${name} gave the best guess. Nothing was timed.`;
  if (inherited || !own) return html`${name} holds the record, from an earlier job.`;
  if (!rival) return html`${name} won, and no other rule has a timed trial.`;
  const ratio = rival.best.cost / own.cost;
  const link = trialLink(rival.best.number, `the best of ${rival.rule}`);
  if (ratio <= 1) return html`${name} holds the record, though ${link} seemed as good at first.`;
  const lead =
    scale.timing === "emulated"
      ? `needs 1/${figure(ratio)} of the packets of`
      : `is ${times(ratio)} as fast as`;
  return html`${name} won: its best trial ${lead} ${link}.`;
}

function Rules({ offered, tried, best, scale, inherited }) {
  const fastestFirst = tried.toSorted((a, b) => (a.best?.cost ?? 1e30) - (b.best?.cost ?? 1e30));
  const others = offered.filter(({ rule }) => !tried.some((each) => each.rule === rule));
  const columns = [
    ["Rule", ({ rule, colour }) => html`<${Dot} colour=${colour} />${rule}`],
    ["Trials", ({ count }) => whole(count), "number"],
    ["Failed", ({ count, timed }) => whole(count - timed.length), "number"],
    [
      "Fastest",
      ({ best }) =>
        best && trialLink(best.number, html`<${Cost} value=${best.cost} timing=${scale.timing} />`),
      "number",
    ],
  ];
  const untried = [
    ["Not tried", ({ rule }) => rule, "tight"],
    [
      "Why",
      ({ declined }) =>
        html`<span class="muted">${declined ? `Declined: ${declined}` : "It applies, and has had no trial."}</span>`,
    ],
  ];
  return html`<${Card} title="Rules">
    ${best?.rule && html`<p>${verdict(best, fastestFirst, scale, inherited)}</p>`}
    ${tried.length > 0 && html`<${Table} columns=${columns} rows=${fastestFirst} folds=${false} />`}
    ${others.length > 0 && html`<${Table} columns=${untried} rows=${others} folds=${false} />`}
    ${!tried.length && !offered.length && html`<${Nothing}>No rule has been asked.<//>`}
  <//>`;
}

export function TimeSplit({ job, split }) {
  if (!split) {
    return html`<${Card}
      title="Where the time went"><${Nothing}>No time has been counted for this job.<//><//>`;
  }
  const counted = Object.values(split).reduce((sum, seconds) => sum + seconds);
  const total = Math.max(counted, job.seconds_used);
  const phases = PHASES.map(([key, title, meaning], place) => ({
    title,
    meaning,
    seconds: split[key] ?? total - counted,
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
    note="Timing on another machine counts only while the worker waits for it.">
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
    [
      "Cause",
      (group) => html`<${State} state=${group.status} /> ${group.cause}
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
