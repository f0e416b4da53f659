import { deviceName, percent, whole } from "../lib/format.js";
import { LIVE, usePolled } from "../lib/loading.js";
import { jobLink } from "../lib/routing.js";
import { html } from "../lib/ui.js";
import { Ago, Card, Heading, Meter, Nothing, Pending, State, Table } from "../parts/basics.js";

const load = (share) => html`${percent(share)}<${Meter} share=${share} label="Load" />`;

const Listed = ({ title, note, columns, rows, rowKey, children }) =>
  html`<${Card} title=${title} note=${rows.length > 0 && note}>
    ${
      rows.length
        ? html`<${Table} columns=${columns} rows=${rows}
      rowKey=${rowKey} />`
        : html`<${Nothing}>${children}<//>`
    }
  <//>`;

export function Devices() {
  const { data: fleet, error } = usePolled("dashboard/fleet", LIVE);
  const heading = html`<${Heading} title="Devices and workers"
    below="A worker searches for kernels and builds them. A measurer runs them on a device." />`;
  if (!fleet) return html`${heading}<${Pending} error=${error} />`;
  const online = fleet.workers.filter((worker) => worker.state !== "offline");
  const since = (time) => html`<${Ago} time=${time} now=${fleet.now} />`;
  const heard = ["Last heartbeat", ({ last_heard_at }) => since(last_heard_at), "number"];
  const loadOf = (name) =>
    online.reduce(
      (sum, { device_loads }) => sum + (new Map(Object.entries(device_loads)).get(name) ?? 0),
      0,
    );
  const devices = [
    [
      "Device",
      ({ name, address }) => html`${name}<small>${address ?? "a worker's own CPU"}</small>`,
    ],
    [
      "Model",
      ({ kind, model, threads }) => html`${deviceName(model, threads, kind)}<small>${kind}</small>`,
    ],
    ["State", ({ state, reason }) => html`<${State} state=${state} /><small>${reason}</small>`],
    ["Load", ({ name, state }) => state !== "offline" && load(Math.min(1, loadOf(name)))],
    heard,
  ];
  const workers = [
    [
      "Worker",
      ({ name, emulates_hexagon }) =>
        html`${name}<small>${emulates_hexagon && "can emulate Hexagon"}</small>`,
    ],
    [
      "Job",
      (each) =>
        ["busy", "waiting"].includes(each.state) &&
        html`<a href=${jobLink(each.job_id)}>${each.job_title}</a>`,
    ],
    [
      "State",
      ({ state, waiting_for }) =>
        html`<${State} state=${state} /><small>${state === "waiting" && `for ${waiting_for}`}</small>`,
    ],
    ["Load", (each) => ["busy", "waiting", "idle"].includes(each.state) && load(each.load)],
    heard,
  ];
  const waiting = [
    ["Waiting for", ({ waiting_for }) => waiting_for ?? "a turn with a worker"],
    ["Jobs", ({ jobs }) => whole(jobs), "number"],
    [
      "The oldest",
      ({ oldest_id, oldest_title }) => html`<a href=${jobLink(oldest_id)}>${oldest_title}</a>`,
    ],
    ["Submitted", (group) => since(group.since), "number"],
  ];
  const byName = ({ name }) => name;
  return html`${heading}
    <${Listed} title="Devices" columns=${devices} rows=${fleet.devices} rowKey=${byName}
      note="Load is the share of the last minute spent checking and timing.">
      No device has been heard from. Start <code>tunery measurer</code> on a machine that has one.
    <//>
    <${Listed} title="Workers" columns=${workers} rows=${fleet.workers} rowKey=${byName}
      note="Load is the share of the last minute spent working on jobs. A silent worker has missed its latest heartbeats, and may have died.">
      No worker is running. Start <code>tunery worker</code>.
    <//>
    <${Listed} title="Waiting" columns=${waiting} rows=${fleet.waiting}
      rowKey=${({ waiting_for }) => waiting_for ?? ""}>
      No job is waiting.
    <//>`;
}
