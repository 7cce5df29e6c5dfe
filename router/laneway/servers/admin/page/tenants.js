// What each tenant has spent, and what is left of each of its limits.

import { read } from "./api.js";
import { bar, byId, fill, html, table } from "./dom.js";
import { own, sum } from "./figures.js";
import { NONE, count, dollars } from "./format.js";

const POLL_MS = 5000;
const PATIENCE_MS = 20000;
const NO_TENANT = "No tenant, or unused hardware";
const ABOUT = {
  ledger:
    "Spending is as laneway usage reports it: tokens, plus a share of hardware paid by the hour. " +
    "Days and months are in UTC. Limits in dollars count only tokens.",
  unread: "Spending cannot be read from the gateway's database at the moment.",
  none:
    "No usage is stored, because the configuration has no admin section. " +
    "Spending here covers only tokens, and only since the gateway started.",
};

/** Undefined until it has been read, and null if it could not be. */
let spending;
let dueAt = 0;

async function refresh() {
  dueAt = Infinity;
  spending = await read("spending.json", PATIENCE_MS);
  dueAt = performance.now() + POLL_MS;
}

export function showTenants({ access, has_ledger, now, recent }) {
  if (access === "full" && has_ledger && performance.now() >= dueAt) refresh();
  const limits = Map.groupBy([...now.tenant_caps, ...now.tenant_rate_limits], (each) => each.tenant);
  const sinceStart = Object.fromEntries(Object.entries(recent.tenant_dollars).map(([name, paid]) => [name, [paid]]));
  const periods = has_ledger
    ? { "Spent today": spending?.today, "Spent this month": spending?.month }
    : { "Spent since the gateway started": sinceStart };
  const amounts = Object.values(periods);
  const spent = (period, name) => sum(own(period ?? {}, name) ?? []);
  const names = [...new Set([...limits.keys(), ...amounts.flatMap((period) => Object.keys(period ?? {}))])]
    .filter((name) => name || amounts.some((period) => spent(period, name)))
    .sort((a, b) => !a - !b || spent(amounts[0], b) - spent(amounts[0], a));
  const rows = names.map((name) => [
    name || NO_TENANT,
    ...amounts.map((period) => (period ? dollars(spent(period, name)) : NONE)),
    limits.get(name)?.map(limit) ?? NONE,
  ]);
  const numbers = Object.fromEntries(Object.keys(periods).map((heading) => [heading, "number"]));
  byId("tenants-section").hidden = access !== "full" || !(rows.length || spending === null);
  fill("tenants-about", ABOUT[!has_ledger ? "none" : spending === null ? "unread" : "ledger"]);
  fill("tenants", access === "full" && table({ Tenant: "words", ...numbers, Limits: "words limits" }, rows));
}

function limit({ limit: name, size, left }) {
  const amount = (value) => (name.startsWith("dollars") ? dollars(value) : count(Math.floor(value)));
  const rest = Math.max(0, left);
  const share = size ? rest / size : 0;
  const words = html("span", "", `${name}: ${amount(rest)} of ${amount(size)} left`);
  return html("div", "limit", bar([share < 0.2 ? "warn" : "plain", share]), words);
}
