// One request's report, as `laneway why` prints it.

import { html, table } from "./dom.js";
import { count, duration, sentence } from "./format.js";

const TONES = { on_target: "good", late: "warn", refused: "bad", failed: "bad" };
const ATTEMPTS = {
  "Backend tried": "words why bare",
  "Sent after": "number",
  "Predicted first token": "number",
  "Actual first token": "number",
  "Total time": "number",
  "Prompt tokens cached": "number",
};
const OTHERS = { "Backend not chosen": "words", "Predicted first token": "number", "Why not": "words why bare" };

/** The attempt that answered, or else the last one that did not lose to an attempt beside it. */
export const answering = ({ attempts }) =>
  attempts.findLast((each) => each.outcome === "finished") ??
  attempts.findLast((each) => each.ttft_s !== null) ??
  attempts.findLast((each) => each.outcome !== "cancelled") ??
  attempts[0];

export function outcome({ outcome, target_ttft_s }) {
  if (outcome === "on_target" && target_ttft_s === null) return html("span", "pill", "finished");
  return html("span", `pill ${TONES[outcome] ?? ""}`, outcome.replace("_", " "));
}

export function reportOf(report) {
  const target = report.target_ttft_s ? `, against a target of ${duration(report.target_ttft_s)}` : "";
  const facts = {
    Arrived: `${new Date(1000 * report.arrived_at).toLocaleString()}, at ${report.replica}`,
    Tenant: report.tenant,
    Model: report.model + (report.requested_model && `, for a request that named ${report.requested_model}`),
    "Fell back from": report.fallbacks.join("; "),
    "Latency class": report.latency_class && `${report.latency_class} (${report.class_reason})`,
    "Time in the queue": `${duration(report.queue_s)}${report.queue_reason && `. ${sentence(report.queue_reason)}`}`,
    "Time to first token": (report.ttft_s === null ? "No token came" : duration(report.ttft_s)) + target,
    "Total time": duration(report.total_s),
  };
  const attempts = report.attempts.map((each) => [
    [each.backend, html("div", "note", `${sentence(each.reason)} ${sentence(each.outcome)}`), phases(each)],
    duration(each.start_s),
    duration(each.predicted_ttft_s),
    duration(each.ttft_s),
    duration(each.total_s),
    `${count(each.cached_tokens)} of ${count(each.prompt_tokens)}`,
  ]);
  const others = report.other_backends.map((each) => [each.backend, duration(each.predicted_ttft_s), each.reason]);
  return [
    html("h2", "words", report.request_id, outcome(report)),
    html("p", "", sentence(report.summary)),
    html("dl", "", Object.entries(facts).map(([name, value]) => value && [html("dt", "", name), html("dd", "", value)])),
    attempts.length > 0 && table(ATTEMPTS, attempts),
    others.length > 0 && table(OTHERS, others),
  ];
}

function phases({ backend, prefill_backend, prefill_s, transfer_s, first_step_s }) {
  const words =
    `The prefill on ${prefill_backend} took ${duration(prefill_s)}, the KV cache transfer took ` +
    `${duration(transfer_s)}, and the first decode step on ${backend} took about ${duration(first_step_s)}.`;
  return prefill_s !== null && html("div", "note", words);
}
