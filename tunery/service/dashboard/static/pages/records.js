import { counted, deviceName, percent, targetName, tensor } from "../lib/format.js";
import { CALM, usePolled } from "../lib/loading.js";
import { filterBy, jobLink, link, withQuery } from "../lib/routing.js";
import { html } from "../lib/ui.js";
import { Card, Download, Heading, Nothing, Pager, Pending, Table } from "../parts/basics.js";
import { Field } from "../parts/field.js";
import { Result, Rule } from "../parts/result.js";
import { Roofline } from "../parts/roofline.js";

const PAGE = 10;
const SOURCES = { measured: "", emulated: ", emulated", none: ", not measured" };
const MODELS_SHOWN = 5;

/** A model's function is listed under each model that has it. */
function Workload({ record: { job_id, title, uses, arguments: tensors } }) {
  const [first] = uses;
  const address = (use) => jobLink(use.job_id, { function: use.function });
  const models = uses
    .slice(0, MODELS_SHOWN)
    .map((use, place) => html`${place ? ", " : "In "}<a href=${address(use)}>${use.job_title}</a>`);
  const others = uses.length - MODELS_SHOWN;
  return html`<a href=${first ? address(first) : jobLink(job_id)}>${first?.function ?? title}</a>
    <small>${tensors.map(tensor).join(", ")}</small>
    ${first && html`<small>${models}${others > 0 && ` and ${counted(others, "other")}`}</small>`}`;
}

const COLUMNS = [
  ["Workload", (record) => html`<${Workload} record=${record} />`],
  [
    "Device",
    ({ kind, target, device, threads }) =>
      html`${targetName(kind, target)}<small>${deviceName(device, threads, kind)}</small>`,
    "device",
  ],
  ["Rule", (record) => html`<${Rule} of=${record} />`, "tight"],
  ["Of its roof", ({ place }) => place?.share && percent(place.share), "number"],
  ["Best", (record) => html`<${Result} of=${record} />`, "number"],
];

const keyOf = ({ setup, timing }) => `${setup}-${timing}`;

function nameOf({ requested_as, kind, target, device, threads, timing, records }) {
  const name = targetName(requested_as ?? kind, JSON.parse(target));
  const on = device ? ` on ${deviceName(device, threads, kind)}` : "";
  return `${name}${on}${SOURCES[timing]} (${counted(records, "record")})`;
}

function LogOf({ recordSet }) {
  const { kind, target, timing, device, threads } = recordSet;
  const name = [
    "tunery-log",
    targetName(kind, JSON.parse(target)),
    deviceName(device, threads, kind),
    timing,
  ];
  return html`<${Download} path="v1/logs?${new URLSearchParams({ target, timing, device, threads })}"
    name=${name.filter(Boolean).join(" ")}
    aria-label="Download the log for ${nameOf(recordSet)}">Download<//>`;
}

const LOGS = [
  ["Target", nameOf],
  ["Log", (recordSet) => html`<${LogOf} recordSet=${recordSet} />`, "number"],
];

export function Records({ query }) {
  const { search, dtype, before } = query;
  const { data: { record_sets: recordSets, dtypes } = {}, error: noRecordSets } = usePolled(
    "dashboard/record_sets",
    CALM / 2,
  );
  const chosen = recordSets?.find((recordSet) => keyOf(recordSet) === query.target);
  const isUnknown = !!query.target && !chosen;
  const wanted = { search, dtype };
  const path = withQuery("dashboard/records", {
    ...wanted,
    setup: chosen?.setup,
    timing: chosen?.timing,
    before,
    limit: PAGE,
  });
  const { data, error } = usePolled(recordSets && path, CALM / 2, { lingers: true });
  const page = isUnknown ? { records: [] } : data;
  const heading = html`<${Heading} title="Records"
    below="A record is the best kernel found so far for one workload on one device." />`;
  if (!recordSets) return html`${heading}<${Pending} error=${noRecordSets} />`;
  if (!recordSets.length) {
    return html`${heading}<${Card}><p>There are no records yet. <a
      href=${link("/new")}>Submit a job</a> to make one.</p><//>`;
  }
  const plotted = query.target ? chosen : recordSets.find(({ timing }) => timing === "measured");
  return html`${heading}
    <${Card} title="Best records"
      note="A rule is a family of kernels. The roof is the most that the device can do, as drawn below.">
      <div class="fields few" role="search">
        <${Field} label="Search" type="search" placeholder="conv2d 56x56" maxlength="200"
          hint="An operator, a shape, a dtype, a target, a rule or a model's name."
          value=${search} onChange=${filterBy("search")} />
        <${Field} label="Data type" value=${dtype} onChange=${filterBy("dtype")}
          options=${[["", "Any"], ...[...new Set([...dtypes, dtype || dtypes[0]])].map((each) => [each])]} />
        <${Field} label="Target" value=${query.target} onChange=${filterBy("target")}
          problem=${isUnknown ? "No record is for this target. Choose another." : undefined}
          options=${[["", "Any"], ...(isUnknown ? [[query.target]] : []), ...recordSets.map((recordSet) => [keyOf(recordSet), nameOf(recordSet)])]} />
      </div>
      ${!page && html`<${Pending} error=${error} />`}
      ${page?.records.length === 0 && html`<${Nothing}>No record matches.<//>`}
      ${
        page?.records.length > 0 &&
        html`<${Table} columns=${COLUMNS} rows=${page.records}
        rowKey=${({ trial_id }) => trial_id} />`
      }
      <${Pager} before=${before} next=${page?.next} />
    <//>
    ${plotted && html`<${Roofline} key=${keyOf(plotted)} recordSet=${plotted} wanted=${wanted} />`}
    <${Card} title="Logs"
      note="A log is a folder of records that your own TVM can build kernels from. Each of these holds all the best records of its target, whatever you search for above.">
      <${Table} columns=${LOGS} rows=${chosen ? [chosen] : recordSets} rowKey=${keyOf} folds=${false} />
    <//>`;
}
