import { counted, duration, figure } from "../lib/format.js";
import { amend, here } from "../lib/routing.js";
import { html } from "../lib/ui.js";
import { Card, Nothing } from "../parts/basics.js";
import { Plot, axis, line, marks } from "../parts/chart.js";
import { asCrowd } from "../parts/crowd.js";
import { Source } from "../parts/result.js";

const CROWD = 1000;
const METHOD =
  "Each dot is one brief timing of a trial. A machine's speed varies, so the leaders are timed again for longer, side by side. The star is the winner of that race, and it may not be the highest dot.";

const HorizontalAxis = ({ query }) =>
  html`<select aria-label="Horizontal axis" value=${query.against ?? ""}
    onChange=${({ target }) => amend({ against: target.value })}>
    <option value="">By time</option>
    <option value="trials">By trial</option>
  </select>`;

const compare = ({ trial }) => trial && (location.hash = here({ tab: "compare", b: trial.number }));

const describing =
  (scale) =>
  ({ trial }, { label } = {}) =>
    !trial
      ? label
      : [
          `Trial ${trial.number}, ${trial.rule}${trial.isWinner ? ", the winner" : ""}`,
          scale.describe(trial.raced ?? trial.cost) + (trial.raced ? ", as the record" : ""),
          `after ${duration(trial.seconds)}`,
        ];

function dots(rules, scale, x) {
  const isCrowded = rules.reduce((sum, { count }) => sum + count, 0) > CROWD;
  const look = { hollow: scale.timing === "emulated" };
  return rules
    .map(({ rule, colour, timed }) => ({
      label: rule,
      data: timed
        .filter((t) => x(t) !== null)
        .map((trial) => ({ x: x(trial), y: scale.of(trial.cost), trial })),
      ...marks(colour, look),
    }))
    .filter(({ data }) => data.length)
    .map((dataset) => (isCrowded ? asCrowd(dataset) : dataset));
}

function bestSoFar(trials, scale, x) {
  const steps = [];
  for (const trial of trials) {
    if (!trial.cost || trial.cost >= steps.at(-1)?.trial.cost) continue;
    if (steps.at(-1)?.x === x(trial)) steps.pop();
    steps.push({ x: x(trial), y: scale.of(trial.cost), trial });
  }
  return [...steps, { ...steps.at(-1), x: x(trials.at(-1)) }];
}

export function Curve({ trials, rules, scale, query, isLive, winner, inherited }) {
  const byNumber = query.against === "trials";
  const x = (trial) => (byNumber ? trial.number : trial.seconds);
  const borderDash = scale.timing === "emulated" ? [6, 4] : [];
  const earlier = () => ({
    label: "an earlier job's record",
    data: [0, x(trials.at(-1))].map((x) => ({ x, y: scale.of(winner.raced) })),
    ...line("edge", { borderDash }),
  });
  const star = () => ({
    label: "winner",
    data: [{ x: x(winner), y: scale.of(winner.raced), trial: winner }],
    ...marks("text", { hollow: true, radius: 9 }),
    pointStyle: "star",
  });
  const make = () => ({
    datasets: [
      ...(winner && inherited ? [earlier()] : []),
      ...(winner?.number ? [star()] : []),
      {
        label: "best trial so far",
        data: bestSoFar(trials, scale, x),
        ...line("text", { stepped: true, borderDash }),
      },
      ...dots(rules, scale, x),
    ],
    x: axis(byNumber ? "Trial" : "Seconds spent tuning", { beginAtZero: true }),
    y: axis(scale.title, scale.axis),
  });
  const timed = rules.reduce((sum, { timed }) => sum + timed.length, 0);
  if (!timed) {
    const cause = isLive ? "No trial has been timed yet." : "This job timed no trial.";
    return html`<${Card} title="Best speed against time"><${Nothing}>${cause}<//><//>`;
  }
  const isMeasured = scale.timing === "measured";
  const aside = html`<div class="row">
    <${Source} timing=${scale.timing} />
    <${HorizontalAxis} query=${query} />
  </div>`;
  const note = `${isMeasured ? METHOD : ""} Click a dot to compare it with the winner.`;
  return html`<${Card} title="Best speed against time" aside=${aside} note=${note}>
    <${Plot} label="Best speed over ${counted(timed, "trial")}" make=${make}
      inputs=${[rules, scale, byNumber, winner?.number, winner?.raced]}
      describe=${describing(scale)} open=${compare} />
  <//>`;
}

export function Predictions({ rules, scale }) {
  const title = `Predicted against ${scale.timing === "emulated" ? "emulated" : "measured"}`;
  if (!rules.some(({ timed }) => timed.some(({ score }) => score !== null))) {
    return html`<${Card} title=${title}><${Nothing}>The cost model has scored no timed trial.<//><//>`;
  }
  const make = () => ({
    datasets: dots(rules, scale, (trial) => trial.score),
    x: axis("Score before the trial (higher is faster)"),
    y: axis(scale.title, scale.axis),
  });
  const describe = (point) => [...describing(scale)(point), `scored ${figure(point.x)}`];
  return html`<${Card} title=${title} aside=${html`<${Source} timing=${scale.timing} />`}
    note="The cost model scores candidates, to choose which are worth timing. It only ranks them, and it learns during the job, so look for a rising trend.">
    <${Plot} label=${title} make=${make} inputs=${[rules, scale]} describe=${describe}
      open=${compare} />
  <//>`;
}
