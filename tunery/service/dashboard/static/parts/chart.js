import { figure } from "../lib/format.js";
import { colour, theme } from "../lib/theme.js";
import { html, useEffect, useRef, useState } from "../lib/ui.js";
import { crowdPainter } from "./crowd.js";

export function axis(title, { format = figure, ...options } = {}) {
  // A logarithmic axis has a tick at every digit, and needs far fewer labels.
  const digits = (value) => Number(value.toPrecision(3)).toExponential();
  const logarithmic = options.type === "logarithmic";
  const callback = (value, _, ticks) => {
    const decades = logarithmic ? Math.abs(Math.log10(ticks.at(-1).value / ticks[0].value)) : 0;
    if (decades > 3) return Math.abs(Math.log10(value) % 1) < 1e-9 ? format(value) : null;
    if (!logarithmic || decades < 0.25) return format(value);
    return (decades > 0.8 ? /^[125]e/ : /^\d(\.5)?e/).test(digits(value)) ? format(value) : null;
  };
  return {
    type: "linear",
    title: { display: !!title, text: title },
    ticks: {
      maxRotation: 0,
      autoSkipPadding: 16,
      includeBounds: false,
      ...(format && { callback }),
    },
    grid: { color: colour("line", 0.7) },
    border: { color: colour("line") },
    ...options,
  };
}

/** Emulated results are hollow. */
export const marks = (name, { hollow = false, radius = 3.5, opacity = 0.75 } = {}) => ({
  backgroundColor: hollow ? "transparent" : colour(name, opacity),
  borderColor: colour(name),
  borderWidth: hollow ? 1.5 : 0,
  pointRadius: radius,
  pointHoverRadius: radius + 2,
});

export const line = (name, options) => ({
  showLine: true,
  borderColor: colour(name),
  backgroundColor: colour(name),
  borderWidth: 2,
  pointRadius: 0,
  pointHitRadius: 0,
  pointStyle: "line",
  ...options,
});

/**
 * `make` gives `{datasets, x, y}`, and is called again when `inputs` change. `describe` gives the
 * lines of a point's tooltip, and `open` is called with a point that is clicked.
 */
export function Plot({ label, make, inputs, describe, open, tall, legend = true }) {
  const canvas = useRef();
  const chart = useRef();
  const [inView, setInView] = useState(false);
  useEffect(() => {
    // One that is out of view waits, so that those in view come sooner.
    const watcher = new IntersectionObserver((entries) => setInView(entries.at(-1).isIntersecting));
    watcher.observe(canvas.current);
    return () => (watcher.disconnect(), chart.current?.destroy());
  }, []);
  const draw = () => {
    Chart.defaults.color = colour("muted");
    Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
    const { datasets: made, labels, x, y } = make();
    const datasets = made.filter(({ data }) => data.length); // or the legend would name them
    // Chart.js takes data that it need not parse to be in order.
    if (!labels) datasets.forEach(({ data }) => data.sort((a, b) => a.x - b.x));
    const pointAt = ([hit]) => hit && datasets[hit.datasetIndex].data[hit.index];
    const options = {
      animation: false,
      parsing: labels ? undefined : false,
      maintainAspectRatio: false,
      color: colour("muted"),
      scales: { x, y },
      interaction: { mode: "nearest", intersect: true },
      onClick: (_, hits) => pointAt(hits) && open?.(pointAt(hits)),
      onHover: (_, hits) => (canvas.current.style.cursor = open && hits.length ? "pointer" : ""),
      plugins: {
        legend: {
          display: legend,
          position: "bottom",
          labels: { usePointStyle: true, boxHeight: 7 },
        },
        tooltip: {
          displayColors: false,
          filter: (_, place) => place === 0,
          callbacks: { title: () => "", label: ({ raw, dataset }) => describe(raw, dataset) },
        },
      },
    };
    if (!chart.current) {
      chart.current = new Chart(canvas.current, {
        type: "scatter",
        data: { datasets, labels },
        options,
        plugins: [crowdPainter],
      });
      return;
    }
    // A dataset that is the same object stays hidden if the user has hidden it.
    const old = new Map(chart.current.data.datasets.map((dataset) => [dataset.label, dataset]));
    const kept = datasets.map((dataset) => Object.assign(old.get(dataset.label) ?? {}, dataset));
    Object.assign(chart.current.data, { datasets: kept, labels });
    chart.current.options = options;
    chart.current.update();
  };
  useEffect(() => {
    const timer = setTimeout(draw, inView || chart.current ? 0 : 300);
    return () => clearTimeout(timer);
  }, [inView || !!chart.current, theme.use(), ...inputs]);
  return html`<div class="chart ${tall ? "tall" : ""}">
    <canvas ref=${canvas} role="img" aria-label=${label}></canvas>
  </div>`;
}
