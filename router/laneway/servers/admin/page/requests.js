// The list of requests: the latest, or those that were searched for. Each opens to its report.

import { read } from "./api.js";
import { byId, empty, fill, html, laneName, note, table } from "./dom.js";
import { NONE, ago, duration, plural, sentence } from "./format.js";
import { answering, outcome, reportOf } from "./report.js";

const COLUMNS = {
  Outcome: "bare",
  Ended: "bare",
  "Latency class": "bare",
  Tenant: "words",
  Backend: "words",
  Model: "words model",
  "What happened": "words why bare",
  "First token": "number",
  "Request id": "words id",
};
const SEARCH_PATIENCE_MS = 10000;

const [rows, field, dialog] = [byId("requests"), byId("find"), document.querySelector("dialog")];
/** The arguments of the last `showRequests`, and the reports that the rows stand for. */
let latest;
let shown = [];
/** Null unless a search is shown. Its `found` is null if the gateway did not answer. */
let search = null;
let isPointedAt = false;

const isHeld = () => shown.length > 0 && (isPointedAt || rows.contains(document.activeElement));

export function showRequests(status, lanes, isForced = false) {
  latest = [status, lanes];
  const isAllowed = status.access === "full";
  byId("search").hidden = !isAllowed;
  fill("requests-about", isAllowed && about());
  if (isHeld() && isAllowed && !isForced) return;
  shown = !isAllowed ? [] : search ? (search.found ?? []) : status.requests;
  const row = (report, n) => cells(report, n, status.time, lanes);
  rows.classList.toggle("no-tenants", !shown.some((report) => report.tenant));
  fill("requests", shown.length ? table(COLUMNS, shown.map(row)) : empty(whyEmpty(isAllowed)));
}

/** Scrolls by as much as a change to the panels above has moved a row that is being pointed at. */
export function keepingRowsInPlace(change) {
  const top = rows.getBoundingClientRect().top;
  change();
  if (isPointedAt) scrollBy(0, rows.getBoundingClientRect().top - top);
}

function about() {
  if (search) return `Showing the newest ${plural(search.found?.length ?? 0, "result")}. Clear the search to see live requests.`;
  if (isHeld()) return "The list is paused while the pointer or the focus is on it.";
  return "This is a sample of every outcome. Open a request to see why it went where it did.";
}

function whyEmpty(isAllowed) {
  if (!isAllowed) return "Requests are shown only with the admin key.";
  if (!search) return "A request appears here when it ends.";
  return search.found ? "No recent request matches." : "The gateway did not answer the search.";
}

function cells(report, n, time, lanes) {
  const name = report.latency_class;
  const lane = lanes.find((each) => each.name === name) ?? { name: name || "no class", color: "plain" };
  const opener = html("button", "", report.request_id);
  opener.value = n;
  const attempt = answering(report);
  return [
    outcome(report),
    note(report.outcome === "open" ? "not yet" : ago(time - report.arrived_at - report.total_s)),
    laneName(lane),
    report.tenant || NONE,
    attempt?.backend ?? NONE,
    report.model || NONE,
    sentence(report.outcome === "on_target" && attempt ? attempt.reason : report.summary),
    duration(report.ttft_s),
    opener,
  ];
}

async function find() {
  const text = field.value.trim();
  const found = text && (await read(`requests.json?find=${encodeURIComponent(text)}`, SEARCH_PATIENCE_MS));
  if (text !== field.value.trim()) return;
  search = text ? { found } : null;
  showRequests(...latest, true);
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  find();
});
field.addEventListener("input", () => field.value.trim() || find());
rows.addEventListener("pointerenter", () => (isPointedAt = true));
rows.addEventListener("pointerleave", () => (isPointedAt = false));
rows.addEventListener("click", ({ target, detail }) => {
  const opener = target.closest("tr")?.querySelector("button");
  if (!opener || (target !== opener && !getSelection().isCollapsed)) return;
  fill("report", reportOf(shown[opener.value]));
  // After a click, the focus would come back to the row and keep the list paused.
  if (detail) opener.blur();
  dialog.showModal();
});
byId("close").addEventListener("click", () => dialog.close());
