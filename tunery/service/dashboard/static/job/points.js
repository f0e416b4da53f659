// A job's trials, which are read once and then only added to.
import { get } from "../lib/api.js";
import { counted, duration, figure } from "../lib/format.js";
import { series } from "../lib/theme.js";

export async function loadPoints(path, signal, held = { trials: [], failed: 0 }) {
  const after = held.trials.at(-1)?.number ?? 0;
  const page = await get(`${path}${path.includes("?") ? "&" : "?"}after=${after}`, { signal });
  // One that had passed has failed a later check.
  if (page.failed_earlier !== held.failed) return loadPoints(path, signal);
  if (!page.number.length && held.timing && !held.more) return held;
  const added = page.number.map((number, at) => ({
    number,
    seconds: page.seconds_used[at],
    rule: page.rule[at],
    cost: page.cost[at],
    score: page.score[at],
  }));
  const failed = held.failed + added.filter(({ cost }) => !cost).length;
  const { more, timing } = page;
  return { trials: held.trials.concat(added), failed, more, timing };
}

/**
 * The kernel that holds the record. `raced` is the time that the API gives for it, from longer races
 * than a trial's one brief timing. It has no number and no `cost` if an earlier job found it.
 */
export function winnerOf(best, { winner }, trials) {
  const raced = best?.rule && (best.latency_s ?? best.packets);
  const trial = trials.find(({ number }) => number === winner);
  return raced ? { ...trial, rule: best.rule, raced, isWinner: true } : null;
}

/** The winner, and then the other timed trials from the fastest on. */
export function ranked(trials, winner) {
  const others = trials.filter(({ cost, number }) => cost && number !== winner?.number);
  return [...(winner ? [winner] : []), ...others.sort((a, b) => a.cost - b.cost)];
}

/** How a cost is plotted. A function with no arithmetic has only bytes to show. */
export function scaleOf(timing, { flops, nbytes }) {
  if (timing === "emulated") {
    const axis = { type: "logarithmic", reverse: true };
    const describe = (cost) => `${counted(cost, "packet")}, emulated`;
    return {
      timing,
      title: "Emulated packets (fewer is better)",
      axis,
      of: (cost) => cost,
      describe,
    };
  }
  const [title, work] = flops ? ["GFLOP/s", flops] : ["GB/s", nbytes];
  const of = (cost) => work / cost / 1e9;
  const describe = (cost) => `${figure(of(cost))} ${title}, ${duration(cost)}`;
  return { timing, title, axis: { beginAtZero: true }, of, describe };
}

/** The rules that were tried, with their trials. Each keeps its colour as more come. */
export function byRule(trials) {
  return [...Map.groupBy(trials, ({ rule }) => rule)].map(([rule, own], place) => {
    const timed = own.filter(({ cost }) => cost);
    const best = timed.reduce((best, trial) => (trial.cost < best.cost ? trial : best), timed[0]);
    return { rule, colour: series(place), count: own.length, timed, best };
  });
}
