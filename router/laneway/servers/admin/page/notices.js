// The gateway's state in a word, and a notice for each thing that is wrong.

import { byId, fill, html } from "./dom.js";
import { shareOnTarget } from "./figures.js";
import { age, count, duration, list, plural } from "./format.js";

const CAUSES_SHOWN = 3;
const STATES = {
  down: "down",
  draining: "drained",
  disabled: "disabled",
  paused: "paused",
  lent: "lent to fine-tuning",
};

const notice = (tone, title, detail) => html("p", `notice ${tone}`, html("b", "", title), " ", detail);
const shorten = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);

function announce(tone, state, ...notices) {
  byId("state").className = `pill ${tone}`;
  document.title = `${state} · Laneway`;
  fill("state", state);
  fill("notices", notices);
}

export function showState({ unready, now, recent }, lanes) {
  const down = now.backends.filter((backend) => backend.state === "down");
  const up = now.backends.filter((backend) => backend.state === "up").length;
  const notices = [
    unready && notice("bad", "The gateway is not ready:", `${shorten(unready, 400)}.`),
    !up && !unready && notice("bad", "No backend takes requests.", states(now.backends)),
    !unready && down.length > 0 && notice("warn", `${are(down.length, "backend")} down.`, causes(down)),
    !now.config_is_current &&
      notice("warn", "The configuration file was rejected.", "The last good one is still in use, and the log says why."),
    !now.jobs.storage_up && notice("warn", "Job storage is down.", "Batch jobs wait for it. Other requests are not affected."),
    !(now.spending_is_stored && now.admin_storage_up) &&
      notice("warn", "The gateway's database cannot be reached.", "Usage is kept in memory meanwhile, and known API keys still work."),
    now.replicas === 0 &&
      notice("warn", "The coordination store (Redis) cannot be reached.", "Meanwhile this gateway uses only its own share of each limit."),
    ...lanes.map((lane) => outOfReach(lane, now.backends, recent.flows)),
  ];
  if (unready) announce("bad", "Not ready", notices);
  else if (down.length) announce(up ? "warn" : "bad", `${plural(down.length, "backend")} down`, notices);
  else if (notices.some(Boolean)) announce("warn", "Needs attention", notices);
  else announce("good", "Serving");
  document.body.classList.toggle("trouble", down.length > 0);
  fill("health", `${up} of ${now.backends.length} up`);
  fill("uptime", `Running for ${age(recent.uptime_s)}. Rates cover the last minute.`);
}

export function showLoss(heardAt) {
  const since = heardAt ? `What is shown is from ${heardAt.toLocaleTimeString()}. ` : "";
  announce("bad", "No connection", notice("bad", "Lost contact with the gateway.", `${since}The page keeps trying.`));
}

const are = (n, noun) => `${noun ? plural(n, noun) : count(n)} ${n === 1 ? "is" : "are"}`;

function states(backends) {
  const counts = Object.entries(STATES).map(([state, words]) => {
    const n = backends.filter((backend) => backend.state === state).length;
    return n && `${are(n)} ${words}`;
  });
  return backends.length ? `Of the backends, ${list(counts)}.` : "";
}

function causes(down) {
  const shown = down.slice(0, CAUSES_SHOWN).map(({ name, down_reason }) => `${name}: ${shorten(down_reason, 120)}`);
  return `${shown.join("; ")}${down.length > CAUSES_SHOWN ? "; the rest are listed below" : ""}.`;
}

/** For a class that only hosted APIs have served, whose own first token is later than the target. */
function outOfReach({ name, ttft_s, figures }, backends, flows) {
  const taken_s = figures?.ttft_p50_s - figures?.mean_queue_s;
  if (!ttft_s || !(taken_s > ttft_s) || shareOnTarget([figures]) >= 0.5) return null;
  const used = new Set(flows.filter((way) => way.latency_class === name).map((way) => way.backend));
  const serving = backends.filter((backend) => used.has(backend.name));
  if (!serving.length || !serving.every((backend) => backend.hosted)) return null;
  return notice(
    "warn",
    `The latency target of the class ${name} is out of reach.`,
    `Its requests go only to hosted APIs (${list(serving.map((backend) => backend.name))}), where the first token ` +
      `usually takes ${duration(taken_s)}, against a target of ${duration(ttft_s)}. ` +
      `Raise classes.${name}.ttft in the configuration, or add a faster backend.`,
  );
}
