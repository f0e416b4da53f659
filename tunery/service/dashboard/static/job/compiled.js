// What `tunery compile` made of a model: the parts that won, and the nodes that stayed.
import { counted, percent, whole } from "../lib/format.js";
import { jobLink } from "../lib/routing.js";
import { html } from "../lib/ui.js";
import { Card, Table } from "../parts/basics.js";
import { Ratio } from "../parts/result.js";
import { Findings, labelOf } from "./comparison.js";

const KINDS_SHOWN = 6;

function nodes({ operators }) {
  const kinds = Object.entries(operators);
  const others = kinds.slice(KINDS_SHOWN).reduce((sum, [, count]) => sum + count, 0);
  const shown = kinds.slice(0, KINDS_SHOWN).map(([name, count]) => `${whole(count)} ${name}`);
  return shown.join(", ") + (others ? ` and ${counted(others, "other")}` : "");
}

/** Several examples may have the same sizes. */
const races = ({ races }) =>
  [...new Map(races.map((race) => [labelOf(race), race]))].map(
    ([label, { speed, is_won: isWon }]) =>
      html`<div><${Ratio} of=${speed} /> <span class="muted">${label && `at ${label}`}${!isWon && ", where its nodes run instead"}</span></div>`,
  );

const PARTS = [
  [
    "Compiled part",
    (part) => html`<a href=${jobLink(part.job)}>${part.name}</a><small>${nodes(part)}</small>`,
  ],
  ["Share of the source's time", ({ share }) => percent(share), "number"],
  ["Speed over its own nodes", races, "number"],
];
const STAYED = [
  ["Stays with ONNX Runtime", nodes],
  ["Why", ({ reason }) => reason],
];

export function Compiled({ report: { name, parts, stayed, comparison, notes } }) {
  const share = parts.reduce((sum, part) => sum + part.share, 0);
  return html`<${Card} title="Inside ONNX Runtime" note=${notes.join(" ")}>
    ${
      parts.length
        ? stayed.length > 0 &&
          html`<p>${name} is partly compiled. Its compiled parts had ${share < 0.99 ? percent(share) : "nearly all"} of the source's time.</p>`
        : html`<p class="notice warn">Nothing was compiled, so the result is the source as it was.</p>`
    }
    ${comparison && html`<${Findings} found=${comparison} />`}
    ${parts.length > 0 && html`<${Table} columns=${PARTS} rows=${parts} />`}
    ${stayed.length > 0 && html`<${Table} columns=${STAYED} rows=${stayed} />`}
  <//>`;
}
