// A chart for each class that has a target.

import { empty, html, laneName, note, svg } from "./dom.js";
import { own, shareOnTarget, timeline, toneOf } from "./figures.js";
import { age, duration, score } from "./format.js";

const HEIGHT = 104;
const AXIS = 16;
// Taller peaks are cut off, or one outlier would flatten the target's line against the axis.
const MOST_TARGETS = 2;

export function ttft({ recent }, lanes, width) {
  const points = timeline(recent);
  const promised = lanes.filter((lane) => lane.ttft_s);
  if (!promised.length) return empty("No latency class has a target.");
  return promised.map((lane) => {
    const share = shareOnTarget([lane.figures]);
    const series = points.map((point) => own(point.classes, lane.name));
    const { ttft_p50_s, ttft_p95_s } = lane.figures ?? {};
    return html(
      "figure",
      lane.color,
      html(
        "figcaption",
        "",
        laneName(lane),
        note(ttft_p50_s ? `median ${duration(ttft_p50_s)} · 95% within ${duration(ttft_p95_s)}` : "no tokens in the last minute"),
        share !== null && html("span", `pill ${toneOf(share)}`, `${score(share)} on target`),
      ),
      chart(series, lane.ttft_s, width, points.length * recent.slice_s),
    );
  });
}

function chart(series, target, width, seconds) {
  const peak = Math.max(...series.map((figures) => figures?.ttft_p95_s ?? 0));
  const top = Math.min(MOST_TARGETS * target, Math.max(1.3 * target, 1.05 * peak));
  const floor = HEIGHT - AXIS;
  const x = (n) => 3 + (n * (width - 6)) / (series.length - 1);
  const y = (value) => floor - (floor - 3) * Math.min(1, value / top);
  const trace = (run, key) => run.map((n) => `${x(n)},${y(series[n][key])}`);
  const misses = series.map((figures, n) => {
    const peakAt = { class: "bad", cx: x(n), cy: y(figures?.ttft_p95_s), r: 2.5 };
    const title = svg("title", {}, `95% within ${duration(figures?.ttft_p95_s)}`);
    return figures?.ttft_p95_s > target && svg("circle", peakAt, title);
  });
  return svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": `Time to first token, against a target of ${duration(target)}` },
    svg("path", { class: "axis", d: `M0 ${floor}H${width}` }),
    runs(series).map((run) => {
      const median = trace(run, "ttft_p50_s");
      return [
        svg("polygon", { class: "band", points: [...trace(run, "ttft_p95_s").reverse(), ...median].join(" ") }),
        // The repeated point makes a run of one a dot.
        svg("polyline", { class: "median", points: [median[0], ...median].join(" ") }),
      ];
    }),
    svg("path", { class: "target", d: `M0 ${y(target)}H${width}` }),
    misses,
    svg("text", { class: "halo", x: 0, y: y(target) - 5 }, `target ${duration(target)}`),
    svg("text", { x: 0, y: HEIGHT - 2 }, `${age(seconds)} ago`),
    svg("text", { x: width, y: HEIGHT - 2, "text-anchor": "end" }, "now"),
  );
}

/** The indexes that have a TTFT, split wherever more than a few slices have none. */
function runs(series) {
  const found = [];
  series.forEach((figures, n) => {
    if (!figures?.ttft_p50_s) return;
    if (n - found.at(-1)?.at(-1) <= 4) found.at(-1).push(n);
    else found.push([n]);
  });
  return found;
}
