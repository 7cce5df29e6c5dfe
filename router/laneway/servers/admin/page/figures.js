// What several panels work out from the gateway's status.

import { count } from "./format.js";

const TROUBLES = ["late", "refused", "failed", "invalid", "cancelled"];
const COLORS = 6;
const USUAL = ["interactive", "standard", "batch"];

export const sum = (items, value = (item) => item) => items.reduce((n, i) => n + value(i), 0);
export const requests = (figures) => sum(Object.values(figures?.outcomes ?? {}));

/** A class may be called `constructor`. */
export const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);

/** The classes from the most urgent, each with its colour and its last minute. */
export function lanesOf({ now, recent }) {
  const order = [...new Set([...USUAL, ...now.classes.map((each) => each.name)])];
  return now.classes
    .map((each) => ({
      ...each,
      color: `c${order.indexOf(each.name) % COLORS}`,
      figures: own(recent.classes, each.name),
    }))
    .sort((a, b) => b.priority - a.priority);
}

export const ended = (outcome, figures) => sum(figures, (each) => each?.outcomes[outcome] ?? 0);

/** Counts the outcomes other than on target, as in "3 late". */
export const troubles = (outcomes) => TROUBLES.filter((name) => outcomes[name]).map((name) => `${count(outcomes[name])} ${name}`);

/** As the metrics have it: on target, over those and the gateway's misses. Null if there are none. */
export function shareOnTarget(figures) {
  const kept = ended("on_target", figures);
  const judged = kept + sum(figures, (each) => each?.misses ?? 0);
  return judged ? kept / judged : null;
}

export function toneOf(share) {
  if (share === null) return "";
  return share >= 0.95 ? "good" : share >= 0.8 ? "warn" : "bad";
}

/** A point for every slice, from the oldest, even those in which nothing ended. */
export function timeline({ points, uptime_s, slice_s, kept_s }) {
  const byStart = new Map(points.map((point) => [point.start_s, point]));
  const over = Math.floor(uptime_s / slice_s);
  const length = Math.min(kept_s / slice_s, Math.max(60 / slice_s, over));
  const at = (n) => byStart.get((over - length + n) * slice_s) ?? { classes: {}, dollars: 0 };
  return Array.from({ length }, (_, n) => at(n));
}
