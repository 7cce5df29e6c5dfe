// Recent requests. Each opens to the report that `laneway why` prints.

import { empty, html, laneName, note, table } from "./dom.js";
import { NONE, age, count, duration } from "./format.js";

const TONES = { on_target: "good", late: "warn", refused: "bad", failed: "bad" };
const COLUMNS = {
  Ended: "",
  Class: "",
  Tenant: "words",
  Backend: "words",
  Model: "spare model",
  Why: "words why",
  TTFT: "number",
  Request: "words",
  Outcome: "number",
};

const ago = (seconds) => (seconds < 1 ? "just now" : `${age(seconds)} ago`);

export function requests({ access, requests, time }, lanes) {
  if (access !== "full") return empty("They are shown only with the admin key.");
  if (!requests.length) return empty("A request appears here when it ends.");
  const rows = requests.map((report, n) => {
    const name = report.latency_class;
    const lane = lanes.find((each) => each.name === name) ?? { name: name || "none", color: "plain" };
    const opener = html("button", "", report.request_id);
    opener.value = n;
    return [
      note(ago(time - report.arrived_at - report.total_s)),
      laneName(lane),
      report.tenant || NONE,
      report.attempts.at(-1)?.backend ?? NONE,
      note(report.model),
      why(report),
      duration(report.ttft_s),
      opener,
      outcome(report),
    ];
  });
  return table(COLUMNS, rows);
}

export function reportOf(report) {
  const facts = {
    Arrived: `${new Date(1000 * report.arrived_at).toLocaleString()}, at ${report.replica}`,
    Tenant: report.tenant,
    Model: report.requested_model ? `${report.model} (for ${report.requested_model})` : report.model,
    "Fell back from": report.fallbacks.join("; "),
    Class: report.latency_class && `${report.latency_class} (${report.class_reason})`,
    Queue: duration(report.queue_s) + (report.queue_reason && ` (${report.queue_reason})`),
    TTFT: duration(report.ttft_s) + (report.target_ttft_s ? `, due at ${duration(report.target_ttft_s)}` : ""),
    Total: duration(report.total_s),
  };
  const attempts = report.attempts.map((each) => [
    [each.backend, html("div", "note", `${each.reason}; ${each.outcome}`)],
    duration(each.start_s),
    duration(each.predicted_ttft_s),
    duration(each.ttft_s),
    duration(each.total_s),
    `${count(each.cached_tokens)} of ${count(each.prompt_tokens)}`,
  ]);
  const others = report.other_backends.map((each) => [each.backend, duration(each.predicted_ttft_s), each.reason]);
  const times = { From: "number", Predicted: "number", Prefill: "number", Took: "number spare", Cached: "number spare" };
  return [
    html("h2", "words", report.request_id, outcome(report)),
    html("p", "", report.summary),
    html("dl", "", Object.entries(facts).map(([name, value]) => value && [html("dt", "", name), html("dd", "", value)])),
    attempts.length > 0 && table({ "Attempt on": "words", ...times }, attempts),
    others.length > 0 && table({ "Not on": "words", Predicted: "number", "Because it": "words" }, others),
  ];
}

function outcome({ outcome, target_ttft_s }) {
  if (outcome === "on_target" && target_ttft_s === null) return html("span", "pill", "done");
  return html("span", `pill ${TONES[outcome] ?? ""}`, outcome.replace("_", " "));
}

function why({ outcome, summary, class_reason, attempts }) {
  return outcome === "on_target" ? [note(`${class_reason}; `), attempts.at(-1)?.reason] : summary;
}
