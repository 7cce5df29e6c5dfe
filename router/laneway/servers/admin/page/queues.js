// Each class's queue and outcomes, then any jobs, and tenants' spending and budgets.

import { bar, html, laneName, note, table } from "./dom.js";
import { ended, own, sum } from "./figures.js";
import { NONE, count, dollars, duration, percent, plural } from "./format.js";

const OUTCOMES = ["late", "refused", "failed", "cancelled"];

export function queues({ now, recent }, lanes) {
  const longest = Math.max(10, ...lanes.map((lane) => lane.queued));
  const rows = lanes.map((lane) => {
    const counts = OUTCOMES.map((outcome) => [ended(outcome, [lane.figures]), outcome]).filter(([n]) => n);
    return [
      [laneName(lane), html("div", "note", counts.map(([n, outcome]) => `${count(n)} ${outcome}`).join(" · "))],
      html("span", "meter", bar([lane.color, lane.queued / longest]), count(lane.queued)),
      duration(lane.figures?.mean_queue_s),
    ];
  });
  return [
    table({ Class: "words", "Waiting now": "", "Mean wait": "number" }, rows),
    jobs(now.jobs),
    tenants(now.tenant_budgets, recent.tenant_dollars),
  ];
}

function jobs({ by_state, lines_left, at_risk }) {
  const states = Object.entries(by_state).filter(([, n]) => n);
  const total = sum(states, ([, n]) => n);
  if (!total) return null;
  return html(
    "p",
    "jobs",
    html("b", "", plural(total, "job")),
    note([...states.map(([state, n]) => `${n} ${state}`), `${plural(lines_left, "line")} left`].join(" · ")),
    at_risk > 0 && html("span", "pill warn", `${at_risk} may miss a deadline`),
  );
}

function tenants(budgets, spent) {
  const left = (name) => own(budgets, name) ?? Infinity;
  const meter = (share) => html("span", "meter", bar([share < 0.2 ? "warn" : "plain", share]), percent(share));
  const rows = [...new Set([...Object.keys(budgets), ...Object.keys(spent)])]
    .sort((a, b) => (own(spent, b) ?? 0) - (own(spent, a) ?? 0) || left(a) - left(b))
    .map((name) => [name, left(name) <= 1 ? meter(left(name)) : NONE, dollars(own(spent, name) ?? 0)]);
  return rows.length > 0 && table({ Tenant: "words", "Budget left": "", "Spent since start": "number" }, rows);
}
