import { shared } from "./ui.js";

const root = document.documentElement;
const system = matchMedia("(prefers-color-scheme: dark)");

/** A new object with each change, the system's included. */
export const theme = shared({ chosen: root.dataset.theme });
system.addEventListener("change", () => theme.set({ ...theme.get() }));

export function chooseTheme(chosen) {
  localStorage.setItem("tunery.theme", (root.dataset.theme = chosen));
  theme.set({ chosen });
}

/** One of the style sheet's colours, as a canvas can use it. */
export function colour(name, opacity = 1) {
  root.style.outlineColor = `var(--${name})`;
  return Chart.helpers.color(getComputedStyle(root).outlineColor).alpha(opacity).rgbString();
}

export const series = (place) => `series-${place % 7}`;
