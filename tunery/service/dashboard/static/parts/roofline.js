// A device's records, under the most arithmetic and memory traffic that it can do.
import { isLive } from "../job/progress.js";
import { post, useMayWrite } from "../lib/api.js";
import { deviceName, figure, percent } from "../lib/format.js";
import { CALM, LIVE, usePolled } from "../lib/loading.js";
import { jobLink, withQuery } from "../lib/routing.js";
import { series } from "../lib/theme.js";
import { html, useLayoutEffect, useState } from "../lib/ui.js";
import { Action, Card, Nothing } from "./basics.js";
import { Plot, axis, line, marks } from "./chart.js";
import { Source } from "./result.js";

const MOST_POINTS = 1000;
const NOISE = 1.1;
const ABOUT =
  "The roof is the most that this device can do. A flat line is the speed of its arithmetic, for the records of that colour. The solid slope is the speed of its fastest cache, and the dashed one bounds only data too large for any cache. A kernel near its roof has little left to gain.";

/** The records, by the peak that bounds them. Dtypes whose peaks are equal share a group. */
function groupsOf(records, roof) {
  const byPeak = Map.groupBy(records, ({ place }) => roof?.peaks[place.peak]);
  if (roof && !records.length) byPeak.set(roof.peaks.float32, []);
  return [...byPeak]
    .sort(([a], [b]) => b - a)
    .map(([rate, own], at) => {
      const dtypes = [...new Set(own.map(({ place }) => place.peak))].sort().join(", ");
      return { rate, own, name: rate ? dtypes || "float32" : "records", colour: series(at) };
    });
}

/** A line for each group's peak, and for the fastest cache and main memory. */
function roofLines({ bandwidths }, groups, intensities) {
  const rates = Object.values(bandwidths);
  const [cache, memory] = [Math.max(...rates), rates.at(-1)];
  const [top, bottom] = [groups[0].rate, groups.at(-1).rate];
  const left = Math.min(bottom / cache, ...intensities) / 2;
  const right = Math.max(top / memory, ...intensities) * 2;
  const slope = (name, rate, look) => ({
    label: `${name}, ${figure(rate)} GB/s`,
    data: [left, top / rate].map((x) => ({ x, y: x * rate })),
    ...look,
  });
  return [
    ...groups.map(({ rate, name, colour }) => ({
      label: `${name} peak, ${figure(rate)} GFLOP/s`,
      data: [rate / cache, right].map((x) => ({ x, y: rate })),
      ...line(colour),
    })),
    slope("fastest cache", cache, line("text")),
    slope("main memory", memory, line("edge", { borderWidth: 1, borderDash: [6, 4] })),
  ];
}

function describe({ y, record }, { label }) {
  if (!record) return label;
  const { share, peak, bandwidth } = record.place;
  const roof = share
    ? [`${percent(share)} of its roof (the ${peak} peak, and ${figure(bandwidth)} GB/s)`]
    : [];
  return [
    record.uses[0]?.function ?? record.title,
    `${record.rule}, ${figure(y)} GFLOP/s`,
    ...roof,
  ];
}

function open({ record }) {
  const own = record?.uses[0] ?? record;
  if (own) location.hash = jobLink(own.job_id, { function: own.function });
}

export function Roofline({ recordSet, wanted }) {
  if (recordSet.timing !== "measured") {
    return html`<${Card} title="Roofline" aside=${html`<${Source} timing=${recordSet.timing} />`}>
      <${Nothing}>A roofline needs times from hardware, and these records have none.<//>
    <//>`;
  }
  return html`<${Measured} recordSet=${recordSet} wanted=${wanted} />`;
}

/** The roof, and the job that measures it. The server knows of that job, so a reload does too. */
function useRoof(setup) {
  const path = withQuery("dashboard/roof", { setup });
  const [every, setEvery] = useState(CALM);
  const { data } = usePolled(path, every, { lingers: true });
  useLayoutEffect(() => setEvery(isLive(data?.job) ? LIVE : CALM), [data]);
  return { ...data, isKnown: !!data, measure: () => post(path).then(() => setEvery(LIVE)) };
}

function Measured({ recordSet: { setup, timing, device, threads, kind }, wanted }) {
  const { roof, job, isKnown, measure } = useRoof(setup);
  // `roofOf` is not read. It only makes this ask again when the roof has changed.
  const asked = { ...wanted, setup, timing, limit: MOST_POINTS, roofOf: job?.seconds_used };
  const { data: page } = usePolled(withQuery("dashboard/records", asked), CALM, { lingers: true });
  const mayWrite = useMayWrite();
  const records = page?.records.filter(({ place }) => place?.gflops) ?? [];
  const groups = groupsOf(records, roof);
  const intensities = records.map(({ place }) => place.intensity);
  const make = () => ({
    datasets: [
      ...groups.map(({ name, own, colour }) => ({
        label: name,
        data: own.map((record) => ({ x: record.place.intensity, y: record.place.gflops, record })),
        ...marks(colour, { radius: 4 }),
      })),
      ...(groups.length && groups.every(({ rate }) => rate)
        ? roofLines(roof, groups, intensities)
        : []),
    ],
    x: axis("Operations for each byte read or written", { type: "logarithmic" }),
    y: axis("GFLOP/s", { type: "logarithmic" }),
  });
  const aside = isLive(job)
    ? html`<a href=${jobLink(job.id)}>Measuring the roof…</a>`
    : isKnown &&
      html`<div class="row"><${Action} work=${measure}
        disabled=${!mayWrite}>${roof ? "Measure the roof again" : "Measure the roof"}<//></div>`;
  const note = [
    ABOUT,
    isKnown && !roof && "It has not been measured yet. One short job does that.",
    page?.records.some(({ place }) => !place) &&
      "Records from an earlier release appear once the roof has been measured.",
    page?.next && `The newest ${MOST_POINTS} records are shown.`,
  ];
  return html`<${Card} title="Roofline of ${deviceName(device, threads, kind)}" aside=${aside}
    note=${note.filter(Boolean).join(" ")}>
    ${job?.waiting_for && html`<p class="notice warn">The job is waiting for ${job.waiting_for}.</p>`}
    ${
      !isLive(job) &&
      records.some(({ place }) => place.share > NOISE) &&
      html`<p class="notice warn">A record is faster than its roof. The device was probably busy when the roof was measured, so measure it again.</p>`
    }
    ${job?.error && html`<p class="notice bad">The roof could not be measured: ${job.error}</p>`}
    ${
      page && !records.length && !roof
        ? html`<${Nothing}>No matching record of this device does any arithmetic.<//>`
        : html`<${Plot} label="Speed against arithmetic intensity, for the records found" tall
          make=${make} inputs=${[page, roof]} describe=${describe} open=${open} />`
    }
  <//>`;
}
