// What a search over precision chose for each layer, and the error that came of it.
import { counted } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Card, Stats, Table } from "../parts/basics.js";

const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;

const COLUMNS = [
  ["Layer, by its output", ([name]) => html`<code>${name}</code>`],
  [
    "Precision",
    ([, precision]) =>
      html`<span class="chip ${precision === "float32" ? "" : "good"}">${precision}</span>`,
  ],
];

export function Precision({ found }) {
  if (!found) return null;
  const layers = Object.entries(found.layers).toSorted(([a], [b]) =>
    a.localeCompare(b, "en", { numeric: true }),
  );
  const kinds = [...new Set(Object.values(found.layers))].toSorted();
  const stats = [
    [
      "Error seen",
      found.error === null ? "infinite" : percent(found.error),
      `at worst, on ${counted(found.examples, "example")} that did not calibrate it`,
    ],
    ["Bound", percent(found.max_error), "for each output, against the source"],
    ...kinds.map((kind) => [
      kind,
      layers.filter(([, precision]) => precision === kind).length,
      `of ${counted(layers.length, "layer")}`,
    ]),
  ];
  return html`<${Card} title="Precision">
    <${Stats} stats=${stats} />
    ${
      found.reverted.length > 0 &&
      html`<p class="notice warn">To keep the bound, the check put
        ${" "}${counted(found.reverted.length, "layer")} back in float32.</p>`
    }
    ${
      layers.length > 0 &&
      html`<details>
        <summary>Each layer's precision</summary>
        <${Table} columns=${COLUMNS} rows=${layers} />
      </details>`
    }
  <//>`;
}
