/** The first formatter is slow to make, and would hold up the page's first requests. */
function formatter(Kind, options) {
  let made;
  return (...values) => (made ??= new Kind("en", options)).format(...values);
}

const significant = formatter(Intl.NumberFormat, { maximumSignificantDigits: 3 });
const relative = formatter(Intl.RelativeTimeFormat, { style: "narrow" });

export const whole = formatter(Intl.NumberFormat, { maximumFractionDigits: 0 });
export const figure = (value) => (Math.abs(value) < 1000 ? significant : whole)(value);
export const percent = (share) => `${(share * 100).toFixed(share && share < 0.1 ? 1 : 0)}%`;
// A loss is never rounded up to 1.
export const times = (ratio) => `${figure(ratio < 1 ? Math.min(ratio, 0.999) : ratio)}×`;
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");

const UNITS = [
  [3600, "h", 2],
  [60, "min", 2],
  [1, "s", 1],
  [1e-3, "ms", 1],
  [1e-6, "µs", 1],
];

export function duration(seconds) {
  const [size, unit] = UNITS.find(([size, , from]) => seconds >= size * from) ?? [1e-9, "ns"];
  return seconds ? `${figure(seconds / size)} ${unit}` : "0 s";
}

/** A kernel's time, or an emulator's count. */
export const cost = (value, timing) =>
  timing === "emulated" ? counted(Math.round(value), "packet") : duration(value);

export function ago(time, now = Date.now()) {
  const seconds = Math.max(0, (new Date(now) - new Date(time)) / 1000);
  const steps = [
    [86400, "day"],
    [3600, "hour"],
    [60, "minute"],
  ];
  const [size, unit] = steps.find(([size]) => seconds >= size) ?? [1, "second"];
  return relative(-Math.floor(seconds / size), unit);
}

const ARCHITECTURE = { cuda: "arch", rocm: "mcpu" };

/** A target comes as a name, as JSON text or as an object. */
function configOf(target) {
  if (typeof target !== "string") return target;
  return target.startsWith("{") ? JSON.parse(target) : { kind: target };
}

/** As users would type it. A GPU gets its architecture from `builtFor`, if it names none. */
export function targetName(target, builtFor) {
  const { kind, ...rest } = configOf(target);
  const [key, ...others] = Object.keys(rest);
  if (others.length || (key && key !== ARCHITECTURE[kind]))
    return JSON.stringify({ kind, ...rest });
  const architecture =
    Object.hasOwn(ARCHITECTURE, kind) && (rest[key] ?? builtFor?.[ARCHITECTURE[kind]]);
  return architecture ? `${kind}:${architecture}` : kind;
}

/** Words that need no quoting in a shell, for a file's name. */
export const slug = (text) => (text.match(/[\w.]+/g) ?? []).join("-").slice(0, 100);

export const tensor = ({ dtype, shape }) => `${dtype}[${shape.join("×")}]`;
export const deviceName = (model, threads, kind) =>
  model && kind === "cpu" ? `${model}, ${counted(threads, "thread")}` : model;
