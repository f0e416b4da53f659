import { counted, figure } from "../lib/format.js";
import { ONCE, usePolled } from "../lib/loading.js";
import { amend, here, withQuery } from "../lib/routing.js";
import { html, useMemo } from "../lib/ui.js";
import { Card, Failure, State, Table } from "../parts/basics.js";
import { Field } from "../parts/field.js";
import { Cost, Source, causeOf, kindOf } from "../parts/result.js";
import { ranked } from "./points.js";
import { costColumns } from "./search.js";

const LEADERS = 10;

function useSide(job, query, text) {
  const isValid = /^([1-9]\d{0,5}|)$/.test(text.trim());
  // The last two are not read. They only make it ask again when the answer may have changed.
  const asked = {
    function: query.function,
    number: text.trim(),
    at: job.trials_done,
    state: job.state,
  };
  const path = isValid ? withQuery(`dashboard/jobs/${job.id}/decisions`, asked) : null;
  const { data, error } = usePolled(path, ONCE, { lingers: true });
  const missing = text.trim() ? "There is no such trial." : "There is no winner yet.";
  const problem = !isValid ? "Give a trial's number." : data === null ? missing : undefined;
  return { text, trial: problem ? null : data, problem, error };
}

const titleOf = ({ text, trial }) => {
  if (text.trim()) return `Trial ${text}`;
  return trial
    ? `The winner (${trial.number ? `trial ${trial.number}` : "not tried by this job"})`
    : "The winner";
};

function rowsOf(trials) {
  const names = new Set(trials.flatMap((trial) => Object.keys(trial?.decisions ?? {})));
  return [...names].map((name) => {
    const cells = trials.map((trial) =>
      JSON.stringify(trial?.decisions[name])?.replaceAll(",", ", ").replaceAll('"', ""),
    );
    const differs = trials.every(Boolean) && cells[0] !== cells[1];
    return { name, differs, cells: cells.map((text) => html`<code>${text ?? "–"}</code>`) };
  });
}

const leaderOf = (number, isWinner) =>
  html`${number ? html`<a href=${here({ b: number })}>Trial ${number}</a>` : "An earlier job's"}${" "}
    ${isWinner && html`<span class="chip good">winner</span>`}`;

export function Compare({ job, query, trials, winner, scale }) {
  const leaders = useMemo(() => ranked(trials, winner).slice(0, LEADERS), [trials, winner]);
  const sides = [useSide(job, query, query.a ?? ""), useSide(job, query, query.b ?? "")];
  const pair = sides.map(({ trial }) => trial);
  const fact = (name, cell) => ({ name, cells: pair.map((trial) => trial && cell(trial)) });
  const decisions = rowsOf(pair);
  const rows = [
    fact(
      "Rule",
      (trial) => html`${trial.rule}<small>${trial.status === "ok" && kindOf(trial)}</small>`,
    ),
    fact(
      "Outcome",
      (trial) => html`<${State} state=${trial.status} /><small>${causeOf(trial)}</small>`,
    ),
    fact(
      scale.timing === "measured" ? "Brief timing" : "Result",
      ({ cost, timing }) =>
        html`<${Cost} value=${cost} timing=${timing} /> <${Source} timing=${timing} />`,
    ),
    ...(scale.timing === "measured"
      ? [
          fact(
            "In the race",
            ({ final_cost: cost }) => html`<${Cost} value=${cost} timing="measured" />`,
          ),
        ]
      : []),
    fact("Cost model's score", ({ score }) => (score === null ? "–" : figure(score))),
    ...decisions,
  ];
  const columns = [
    [
      "Decision",
      ({ name, differs }) => html`${name}${differs && html`<span class="unseen"> differs</span>`}`,
    ],
    ...sides.map((side, place) => [titleOf(side), ({ cells }) => cells[place]]),
  ];
  const leading = [
    ["Trial", ({ number, isWinner }) => leaderOf(number, isWinner)],
    ["Rule", ({ rule }) => rule],
    ...costColumns(scale.timing, (trial) => trial),
  ];
  const differing = decisions.filter(({ differs }) => differs).length;
  return html`<div class="columns lopsided">
    <${Card} title="Two trials side by side"
      aside=${html`<small>${counted(differing, "difference")}</small>`}>
      <div class="fields few">
        ${[
          ["a", "Left"],
          ["b", "Right"],
        ].map(
          ([key, label], place) =>
            html`<${Field} label="${label} trial" inputmode="numeric" placeholder="the winner"
              value=${query[key]}
              problem=${sides[place].problem} onChange=${(value) => amend({ [key]: value })} />`,
        )}
      </div>
      <${Failure} error=${sides[0].error ?? sides[1].error} />
      <${Table} columns=${columns} rows=${rows}
        rowClass=${({ differs }) => (differs ? "differs" : "")} folds=${false} />
    <//>
    ${
      leaders.length > 0 &&
      html`<${Card} title="The leading trials" aside=${html`<${Source} timing=${scale.timing} />`}
      note=${scale.timing === "measured" && "Each trial has one brief timing, which can be lucky. The leaders then race, side by side and for longer, and only the winner's time from that race is kept."}>
      <${Table} columns=${leading} rows=${leaders} rowKey=${({ number }) => number ?? 0} folds=${false} />
    <//>`
    }
  </div>`;
}
