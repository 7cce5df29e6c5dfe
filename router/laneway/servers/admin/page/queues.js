// Each latency class's target, queue and outcomes, and then any batch jobs.

import { bar, html, laneName, note, table } from "./dom.js";
import { own, sum, troubles } from "./figures.js";
import { NONE, count, duration, plural } from "./format.js";

export function queues({ now, recent }, lanes) {
  const longest = Math.max(10, ...lanes.map((lane) => lane.queued));
  const rows = lanes.map((lane) => [
    [laneName(lane), html("div", "note", target(lane)), outcomes(lane.figures)],
    html("span", "meter", bar([lane.color, lane.queued / longest]), count(lane.queued)),
    duration(lane.figures?.mean_queue_s),
  ]);
  const unclassed = own(recent.classes, "");
  if (unclassed) rows.push([["Turned away before a class was chosen", outcomes(unclassed)], NONE, NONE]);
  return [table({ "Latency class": "words", "Queued now": "", "Mean wait": "number" }, rows), jobs(now.jobs)];
}

function target({ ttft_s, ttft_s_per_1k_tokens, tpot_s }) {
  if (!ttft_s) return "No latency target";
  const allowance = ttft_s_per_1k_tokens ? ` plus ${duration(ttft_s_per_1k_tokens)} per 1,000 prompt tokens` : "";
  return `First token in ${duration(ttft_s)}${allowance}${tpot_s ? `, then ${duration(tpot_s)} per token` : ""}`;
}

function outcomes(figures) {
  const counts = troubles(figures?.outcomes ?? {});
  return counts.length > 0 && html("div", "note warn", `${counts.join(", ")} in the last minute`);
}

function jobs({ by_state, lines_left, at_risk }) {
  const states = Object.entries(by_state).filter(([, n]) => n);
  const total = sum(states, ([, n]) => n);
  if (!total) return null;
  return html(
    "p",
    "jobs",
    html("b", "", plural(total, "batch job")),
    note([...states.map(([state, n]) => `${n} ${state}`), `${plural(lines_left, "request")} left`].join(" · ")),
    at_risk > 0 && html("span", "pill warn", `${at_risk} may miss a deadline`),
  );
}
