// Polls the gateway, and draws each panel from the answer.

import { backends } from "./backends.js";
import { fill, html } from "./dom.js";
import { lanesOf } from "./figures.js";
import { flow } from "./flow.js";
import { age, plural } from "./format.js";
import { headlines } from "./headlines.js";
import { keyHeaders, rejectKey, showAccess } from "./key.js";
import { queues } from "./queues.js";
import { reportOf, requests } from "./requests.js";
import { ttft } from "./ttft.js";

const POLL_MS = 1000;
const PATIENCE_MS = 4000;

const byId = (id) => document.getElementById(id);
const notice = (tone, title, detail) => html("p", `notice ${tone}`, html("b", "", title), " ", detail);

let latest = null;
let heardAt = null;

function announce(tone, state, ...notices) {
  byId("state").className = `pill ${tone}`;
  document.title = `${state} · Laneway`;
  fill("state", state);
  fill("notices", notices);
}

function showState({ unready, now, recent }) {
  const down = now.backends.filter((backend) => backend.state === "down").length;
  const up = now.backends.filter((backend) => backend.state === "up").length;
  const notices = [
    unready && notice("bad", "The gateway is not ready:", `${unready.length > 400 ? `${unready.slice(0, 400)}…` : unready}.`),
    !now.config_is_current &&
      notice("warn", "The configuration file was rejected.", "The last good one still serves; the log says why."),
    !now.jobs.storage_up && notice("warn", "Job storage is down.", "Jobs wait for it; live requests are not affected."),
    !(now.spending_is_stored && now.admin_storage_up) &&
      notice("warn", "The state is out of reach.", "Usage waits in memory, and keys that were known still work."),
    now.replicas === 0 &&
      notice("warn", "The coordination store is out of reach.", "This replica keeps to a safe share of the fleet."),
    !up && !unready && notice("bad", "No backend takes requests.", "They are drained or paused."),
  ];
  if (unready) announce("bad", "Not ready", notices);
  else if (down) announce("warn", `${plural(down, "backend")} down`, notices);
  else if (notices.some(Boolean)) announce("warn", "Needs attention", notices);
  else announce("good", "Serving");
  fill("health", `${up} of ${now.backends.length} up`);
  fill("uptime", `up ${age(recent.uptime_s)} · figures are for the last minute`);
}

function showLoss() {
  const since = heardAt ? `What is shown is from ${heardAt.toLocaleTimeString()}. ` : "";
  announce("bad", "No connection", notice("bad", "Lost contact with the gateway.", `${since}Still trying.`));
}

function draw() {
  if (!latest) return;
  const lanes = lanesOf(latest);
  document.querySelector("main").hidden = false;
  fill("headlines", headlines(latest, lanes));
  fill("ttft", ttft(latest, lanes, byId("ttft").clientWidth));
  fill("flow", flow(latest, lanes, byId("flow").clientWidth));
  fill("backends", backends(latest, lanes));
  fill("queues", queues(latest, lanes));
  fill("requests", requests(latest, lanes));
}

async function fetchStatus() {
  try {
    const headers = keyHeaders();
    const reply = await fetch("page/status.json", { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    if (reply.status === 401 && headers.authorization) {
      rejectKey();
      return fetchStatus();
    }
    return reply.ok ? await reply.json() : null;
  } catch {
    return null;
  }
}

async function poll() {
  if (document.hidden) await new Promise((wake) => addEventListener("visibilitychange", wake, { once: true }));
  const status = await fetchStatus();
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (!status) return showLoss();
  [latest, heardAt] = [status, new Date()];
  showState(status);
  showAccess(status.access);
  draw();
}

const dialog = document.querySelector("dialog");
byId("requests").addEventListener("click", ({ target }) => {
  const opener = target.closest("tr")?.querySelector("button");
  if (!opener || (target !== opener && !getSelection().isCollapsed)) return;
  fill("report", reportOf(latest.requests[opener.value]));
  dialog.showModal();
});
byId("close").addEventListener("click", () => dialog.close());
addEventListener("resize", draw);
poll();
