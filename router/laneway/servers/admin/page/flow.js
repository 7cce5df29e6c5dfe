// Ribbons from each class to each kind of hardware, as wide as their share of the requests.

import { empty, svg } from "./dom.js";
import { requests, sum, troubles } from "./figures.js";
import { ago, list, percent, plural, rate } from "./format.js";

const HEIGHT = 268;
// Beside the charts of first tokens, it is as tall as they are.
const CHART_HEIGHT = 135;
const NODE_WIDTH = 8;
const LABEL_HEIGHT = 38;
const GAP = 12;
const FASTEST_FIRST = ["lpu", "tpu", "gpu", "cpu"];

export function flow({ now, recent }, lanes, width) {
  const kinds = [...new Set(now.backends.map((backend) => backend.hardware))];
  const ordered = [...new Set([...FASTEST_FIRST.filter((kind) => kinds.includes(kind)), ...kinds])];
  const sources = lanes.map((lane) => ({ lane, size: 0 }));
  const sinks = ordered.map((kind) => ({ kind, size: 0 }));
  const links = sources.flatMap((from) =>
    sinks.flatMap((to) => {
      const ways = recent.flows.filter((f) => f.latency_class === from.lane.name && f.hardware === to.kind);
      const size = sum(ways, (way) => way.requests);
      from.size += size;
      to.size += size;
      return size ? [{ from, to, size }] : [];
    }),
  );
  const total = sum(links, (link) => link.size);
  if (!total) return empty(whyEmpty(now, recent));

  const most = Math.max(sources.length, sinks.length);
  const height = Math.max(HEIGHT, CHART_HEIGHT * lanes.filter((lane) => lane.ttft_s).length, most * (LABEL_HEIGHT + GAP) + 100);
  const scale = fittingScale([sources, sinks], height, total);
  for (const nodes of [sources, sinks]) spread(nodes, scale, height);
  const [left, right] = width < 480 ? [84, width - 76] : [104, width - 132];
  const perSecond = (node) => `${rate(node.size / recent.window_s)} req/s`;
  return svg(
    "svg",
    { width, height, role: "img", "aria-label": links.map(describe).join(". ") },
    links.map((link) => ribbon(link, scale, left + NODE_WIDTH, right - NODE_WIDTH)),
    sources.map((node) => [
      post(node, scale, left, node.lane.color),
      label(node, scale, left - 10, "end", node.lane.name, perSecond(node)),
    ]),
    sinks.map((node) => {
      const own = now.backends.filter((backend) => backend.hardware === node.kind);
      const up = ` · ${own.filter((backend) => !backend.down_reason).length}/${own.length} up`;
      const detail = perSecond(node) + (width < 480 ? "" : up);
      return [
        post(node, scale, right - NODE_WIDTH, "ink"),
        label(node, scale, right + 10, "start", node.kind.toUpperCase(), detail),
      ];
    }),
  );
}

function whyEmpty(now, recent) {
  if (now.backends.some((backend) => backend.inflight) || now.classes.some((each) => each.queued)) {
    return "Requests are under way. They are counted when they end.";
  }
  if (!recent.last_activity) return "No request has arrived since the gateway started.";
  const { ended_s, outcomes } = recent.last_activity;
  const wrong = troubles(outcomes);
  return (
    `No request has reached a backend in the last minute. The last one ended ${ago(recent.uptime_s - ended_s)}. ` +
    `The minute up to then had ${plural(requests({ outcomes }), "request")}${wrong.length ? `, with ${list(wrong)}` : ""}.`
  );
}

const describe = ({ from, to, size }) => `${percent(size / from.size)} of ${from.lane.name} to ${to.kind}`;
const slot = (node, scale) => Math.max(LABEL_HEIGHT, node.size * scale);

/** Pixels a request. A thin node still needs room for its label. */
function fittingScale(sides, height, total) {
  const needed = (nodes, scale) => sum(nodes, (node) => slot(node, scale) + GAP) - GAP;
  let scale = (0.8 * height) / total;
  while (sides.some((nodes) => needed(nodes, scale) > height)) scale *= 0.95;
  return scale;
}

function spread(nodes, scale, height) {
  const spare = height - sum(nodes, (node) => slot(node, scale));
  let y = nodes.length > 1 ? 0 : spare / 2;
  for (const node of nodes) {
    node.top = node.free = y + (slot(node, scale) - node.size * scale) / 2;
    y += slot(node, scale) + spare / (nodes.length - 1);
  }
}

function ribbon(link, scale, x0, x1) {
  const { from, to, size } = link;
  const [y0, y1, thickness, middle] = [from.free, to.free, Math.max(1, size * scale), (x0 + x1) / 2];
  from.free += size * scale;
  to.free += size * scale;
  const d =
    `M${x0} ${y0}C${middle} ${y0} ${middle} ${y1} ${x1} ${y1}v${thickness}` +
    `C${middle} ${y1 + thickness} ${middle} ${y0 + thickness} ${x0} ${y0 + thickness}z`;
  const share = { class: "share", x: x0 + 8, y: y0 + thickness / 2 + 4 };
  return [
    svg("path", { class: `ribbon ${from.lane.color}`, d }, svg("title", {}, describe(link))),
    thickness >= 13 && svg("text", share, `${percent(size / from.size)} to ${to.kind.toUpperCase()}`),
  ];
}

function post(node, scale, x, color) {
  const height = Math.max(2, node.size * scale);
  return svg("rect", { class: color, x, y: node.top, width: NODE_WIDTH, height, rx: 2 });
}

function label(node, scale, x, anchor, name, detail) {
  const y = node.top + (node.size * scale) / 2;
  const short = name.length > 12 ? `${name.slice(0, 11)}…` : name;
  return svg(
    "g",
    { "text-anchor": anchor },
    svg("title", {}, name),
    svg("text", { class: "name", x, y: y - 2 }, short),
    svg("text", { x, y: y + 14 }, detail),
  );
}
