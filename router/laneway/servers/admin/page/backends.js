// The fleet's table. Whatever needs attention comes first, and in a large fleet the rest is folded.

import { bar, byId, fill, html, note, table } from "./dom.js";
import { own, sum } from "./figures.js";
import { NONE, brief, count, dollars, list, percent, plural, rate } from "./format.js";

const MOST_UNFOLDED = 8;
const LOW_SHARE = 0.2;
const COLUMNS = {
  Backend: "words",
  Hardware: "",
  "Requests per second": "spare",
  "Running now": "number",
  "Cost per hour": "number spare",
};
const RESTING = { draining: "Draining", disabled: "Disabled", paused: "Paused", lent: "Lent to fine-tuning" };
const ROLES = {
  prefill: "Prefill role: it prefills prompts for other engines.",
  decode: "Decode role: it takes KV caches from prefill engines.",
  both: "Prefill and decode roles: it can do either part of a request.",
};

export function showBackends({ access, now, recent }, lanes) {
  const served = new Map(now.backends.map((backend) => [backend.name, new Map()]));
  for (const way of recent.flows) served.get(way.backend)?.set(way.latency_class, way.requests);
  const total = (byClass) => sum([...byClass.values()]);
  const busiest = Math.max(1, ...[...served.values()].map(total));
  const row = (backend) => {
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
    ];
  };
  const all = [...now.backends].sort((a, b) => concern(b) - concern(a));
  const folded = all.length > MOST_UNFOLDED ? all.filter((backend) => !concern(backend)) : [];
  const shown = all.slice(0, all.length - folded.length);
  fill("backends", shown.length > 0 && table(COLUMNS, shown.map(row)));
  byId("folded").hidden = !folded.length;
  fill("folded-count", plural(folded.length, "healthy backend"));
  fill("healthy", folded.length > 0 && table(COLUMNS, folded.map(row)));
}

function concern({ state, heat, ranks, ranks_up, budget_left }) {
  if (state === "down") return 2;
  return state !== "up" || heat || ranks_up < ranks || (budget_left ?? 1) < LOW_SHARE ? 1 : 0;
}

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
      : note((state === "draining" && !backend.inflight ? "Drained" : RESTING[state]) ?? (hosted ? `${serves} · hosted API` : serves)),
    details(backend),
  );
}

function details(backend) {
  const { state, role, ranks, ranks_up, budget_left, tightest_limit, celsius, heat } = backend;
  const line = (text, worrying) => text && html("span", worrying ? "note warn" : "note", text);
  const limit = tightest_limit ? `its ${tightest_limit} limit` : "its provider's rate limit";
  return [
    line(ROLES[role]),
    ranks > 1 && state === "up" && line(`${ranks_up} of ${ranks} data-parallel ranks are up.`, ranks_up < ranks),
    state !== "down" && [line(cacheSizes(backend)), line(cacheHits(backend))],
    budget_left !== null && line(`${percent(budget_left)} of ${limit} is left.`, budget_left < LOW_SHARE),
    celsius !== null && line(`Its hottest GPU is at ${Math.round(celsius)} °C.`, heat),
    heat > 0 && line("It gets less work until it cools.", true),
  ];
}

function cacheSizes({ kv_tokens, host_tokens }) {
  const tiers = [
    kv_tokens && `${brief(kv_tokens)} tokens in device memory`,
    host_tokens && `${brief(host_tokens)} tokens in host memory`,
  ];
  return tiers.some(Boolean) && `KV cache: ${list(tiers)}.`;
}

function cacheHits({ prompt_tokens, cached_tokens }) {
  const tiers = Object.entries(cached_tokens).map(
    ([tier, tokens]) => tokens && `${percent(tokens / prompt_tokens)} from ${tier} memory`,
  );
  return tiers.some(Boolean) && `Prefix cache hits since it started: ${list(tiers)}.`;
}
