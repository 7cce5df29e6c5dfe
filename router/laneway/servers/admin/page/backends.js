// The fleet's table. Whatever needs attention comes first.

import { bar, html, note, table } from "./dom.js";
import { own, sum } from "./figures.js";
import { NONE, count, dollars, percent, rate } from "./format.js";

export function backends({ access, now, recent }, lanes) {
  const served = new Map(now.backends.map((backend) => [backend.name, new Map()]));
  for (const way of recent.flows) served.get(way.backend)?.set(way.latency_class, way.requests);
  const total = (byClass) => sum([...byClass.values()]);
  const busiest = Math.max(1, ...[...served.values()].map(total));
  const hasLimits = now.backends.some((backend) => limits(backend).some(Boolean));
  const rows = [...now.backends].sort((a, b) => concern(b) - concern(a)).map((backend) => {
    const byClass = served.get(backend.name);
    const metered = ((own(recent.dollars, backend.name) ?? 0) * 3600) / recent.window_s;
    const priced = backend.metered ? access === "full" : backend.dollars_per_hour;
    return [
      identity(backend),
      html("span", "tag", backend.hardware),
      html(
        "span",
        "meter",
        bar(...lanes.map((lane) => [lane.color, (byClass.get(lane.name) ?? 0) / busiest])),
        rate(total(byClass) / recent.window_s),
      ),
      count(backend.inflight),
      priced ? dollars(backend.dollars_per_hour + metered) : NONE,
      ...(hasLimits ? [limits(backend)] : []),
    ];
  });
  const columns = { Backend: "words", Kind: "", "Requests /s": "spare", "In flight": "number", "Cost /h": "number spare" };
  return table(hasLimits ? { ...columns, Limits: "number limits" } : columns, rows);
}

const concern = ({ state, heat }) => (state === "down" ? 2 : state !== "up" || heat ? 1 : 0);
const RESTING = { draining: "Draining", disabled: "Disabled", paused: "Paused", lent: "Lent to fine-tuning" };

function identity(backend) {
  const { name, models, model_count, hosted, down_reason, state } = backend;
  const more = model_count - models.length;
  const serves = models.join(", ") + (more ? ` and ${more} more` : "");
  return html(
    "div",
    "identity",
    html("span", `lane round ${["good", "warn", "bad"][concern(backend)]}`, name),
    state === "down"
      ? html("span", "note bad", `Down: ${down_reason}`)
      : note((state === "draining" && !backend.inflight ? "Drained" : RESTING[state]) ?? (hosted ? `${serves} · hosted` : serves)),
  );
}

function limits({ budget_left, celsius, heat }) {
  const line = (worrying, text) => html("div", worrying ? "warn" : "", text);
  return [
    budget_left !== null && line(budget_left < 0.2, `${percent(budget_left)} of budget left`),
    celsius !== null && line(heat, `${Math.round(celsius)} °C`),
    heat > 0 && line(true, "hot: shedding load"),
  ];
}
