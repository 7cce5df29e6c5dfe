// The figures across the top, each with its last few minutes.

import { html, note, svg } from "./dom.js";
import { ended, own, requests, shareOnTarget, sum, timeline, toneOf } from "./figures.js";
import { NONE, count, dollars, rate, score } from "./format.js";

export function headlines({ access, now, recent }, lanes) {
  const points = timeline(recent);
  const promised = lanes.filter((lane) => lane.ttft_s);
  const share = shareOnTarget(promised.map((lane) => lane.figures));
  const all = Object.values(recent.classes);
  const judged = promised.map((lane) => lane.figures);
  const tokens = (figures) => figures?.tokens ?? 0;
  const byLane = (value) =>
    points.map((point) => lanes.map((lane) => [lane.color, value(own(point.classes, lane.name))]));
  const kept = points.map((point) => {
    const part = shareOnTarget(promised.map((lane) => own(point.classes, lane.name)));
    return part === null ? [] : [["good", part], ["bad", 1 - part]];
  });
  const hourly = sum(now.backends, (backend) => backend.dollars_per_hour);
  const metered = (sum(Object.values(recent.dollars)) * 3600) / recent.window_s;
  const untargeted = sum(lanes.filter((lane) => !lane.ttft_s), (lane) => tokens(lane.figures));
  return [
    tile(
      "Requests that met their latency target",
      html("b", toneOf(share), share === null ? NONE : score(share)),
      `${count(sum(judged, (each) => each?.misses ?? 0))} missed · ` +
        `${count(ended("refused", all))} refused · ${count(ended("cancelled", judged))} cancelled`,
      kept,
    ),
    tile(
      "Requests per second",
      html("b", "", rate(sum(all, requests) / recent.window_s)),
      `${count(sum(now.backends, (b) => b.inflight))} running now · ` +
        `${count(sum(lanes, (lane) => lane.queued))} queued`,
      byLane(requests),
    ),
    tile(
      "Tokens per second",
      html("b", "", rate(sum(all, tokens) / recent.window_s)),
      `Prompt and output tokens · ${rate(untargeted / recent.window_s)} with no latency target`,
      byLane(tokens),
    ),
    access !== "full" ? tile("Cost per hour", html("b", "", NONE), "Shown only with the admin key", []) : tile(
      "Cost per hour",
      html("b", "", dollars(hourly + metered)),
      `${dollars(hourly)} for hardware · ${dollars(metered)} for tokens`,
      points.map((point, n) => {
        const wasUp = (points.length - n) * recent.slice_s <= recent.uptime_s;
        return [["plain", wasUp * hourly], ["metered", (point.dollars * 3600) / recent.slice_s]];
      }),
    ),
  ];
}

function tile(title, figure, detail, stacks) {
  return html("section", "tile", html("h2", "", title), figure, note(detail), columns(stacks));
}

/** Each stack is a list of parts from the bottom, and each part a class and a size. */
function columns(stacks) {
  const tallest = Math.max(...stacks.map((stack) => sum(stack, ([, size]) => size)));
  const parts = stacks.map((stack, x) => {
    let y = 1;
    return stack.filter(([, size]) => size > 0).map(([color, size]) => {
      const height = size / tallest;
      return svg("rect", { class: color, x: x + 0.12, y: (y -= height), width: 0.76, height });
    });
  });
  const box = { viewBox: `0 0 ${stacks.length} 1`, preserveAspectRatio: "none" };
  return svg("svg", { class: "columns", "aria-hidden": true, ...box }, parts);
}
