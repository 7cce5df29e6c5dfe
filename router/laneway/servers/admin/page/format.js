// Numbers as an operator reads them.

export const NONE = "–";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const cents = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });

export const count = (value) => value.toLocaleString("en");
export const dollars = (value) => (value > 0 && value < 0.1 ? `$${value.toFixed(4)}` : cents.format(value));
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** Rounded down, so that one miss is never shown as 100%. */
export const score = (share) => `${Math.floor(1000 * share + 1e-9) / 10}%`;

export function rate(value) {
  if (value >= 100 || value === 0) return compact.format(value);
  return value.toFixed(value > 0 && value < 0.1 ? 2 : 1);
}

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return NONE;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 10 ? `${Number(seconds.toFixed(1))} s` : age(seconds);
}

export function age(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} d`;
}

export const brief = (value) => compact.format(value);
export const ago = (seconds) => (seconds < 1 ? "just now" : `${age(seconds)} ago`);
export const list = (items) => new Intl.ListFormat("en-GB").format(items.filter(Boolean));

/** Gives a clause its capital letter and its full stop. */
export const sentence = (clause) => clause && `${clause[0].toUpperCase()}${clause.slice(1)}.`;
