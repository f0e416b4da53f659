import { access, reachable, signOut } from "./lib/api.js";
import { CALM, usePolled } from "./lib/loading.js";
import { link, route } from "./lib/routing.js";
import { chooseTheme, theme } from "./lib/theme.js";
import { html, render, useEffect, useLayoutEffect, useRef } from "./lib/ui.js";
import { CostModels } from "./pages/cost-models.js";
import { Devices } from "./pages/devices.js";
import { Job } from "./pages/job.js";
import { Jobs } from "./pages/jobs.js";
import { NewJob } from "./pages/new-job.js";
import { Records } from "./pages/records.js";
import { SignIn } from "./pages/sign-in.js";
import { Heading, Pending, Tabs } from "./parts/basics.js";

const PAGES = [
  ["/", "Jobs", Jobs],
  ["/new", "New job", NewJob],
  ["/records", "Records", Records],
  ["/devices", "Devices", Devices],
  ["/cost-model", "Cost model", CostModels],
];

function Page({ path, query }) {
  const [, id] = path.match(/^\/jobs\/([\w-]+)$/) ?? [];
  if (id) return html`<${Job} key=${id} id=${id} query=${query} />`;
  const [, , Found] = PAGES.find(([own]) => own === path) ?? [];
  if (Found) return html`<${Found} query=${query} />`;
  return html`<${Heading} title="No such page" /><a href=${link("/")}>Go to the jobs</a>`;
}

function App() {
  const { path, query, amended } = route.use();
  const granted = access.use();
  const { data, error } = usePolled("dashboard/access", CALM);
  useLayoutEffect(() => data && access.set(data), [data]);

  const main = useRef();
  const view = `${path} ${query.function} ${query.before}`;
  const first = useRef(view);
  useEffect(() => {
    if (view === first.current || amended) return;
    first.current = null;
    main.current.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [view]);

  const section = path.startsWith("/jobs/") ? "/" : path;
  const isIn = granted && granted.rights !== "none";
  return html`<header class="bar">
      <div>
        <button class="unseen" onClick=${() => main.current.focus()}>Skip to the content</button>
        <a class="brand" href=${link("/")}>
          <img src="dashboard/static/icon.svg" width="24" height="24" alt="" />Tunery
        </a>
        <${Tabs} label="Sections"
          tabs=${PAGES.map(([own, title]) => [link(own), title, own === section])} />
        <div class="row">
          ${granted?.rights === "read" && html`<span class="chip">read-only</span>`}
          <select aria-label="Theme" value=${theme.use().chosen}
            onChange=${({ target }) => chooseTheme(target.value)}>
            <option value="auto">System theme</option>
            <option value="light">Light</option>
            <option value="dark">Dark</option>
          </select>
          ${isIn && granted.has_token && html`<button onClick=${signOut}>Sign out</button>`}
        </div>
      </div>
    </header>
    <main ref=${main} tabindex="-1">
      ${
        !reachable.use() &&
        html`<p class="notice warn" role="alert">
        The server does not answer, so this may be out of date. Trying again…
      </p>`
      }
      ${!granted && html`<${Pending} error=${error} />`}
      ${granted && (isIn ? html`<${Page} path=${path} query=${query} />` : html`<${SignIn} />`)}
    </main>`;
}

render(html`<${App} />`, document.getElementById("app"));
