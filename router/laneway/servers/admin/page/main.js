// Polls the gateway, and draws each panel from the answer.

import { read } from "./api.js";
import { showBackends } from "./backends.js";
import { byId, fill } from "./dom.js";
import { lanesOf } from "./figures.js";
import { flow } from "./flow.js";
import { headlines } from "./headlines.js";
import { showAccess } from "./key.js";
import { showLoss, showState } from "./notices.js";
import { queues } from "./queues.js";
import { keepingRowsInPlace, showRequests } from "./requests.js";
import { showTenants } from "./tenants.js";
import { ttft } from "./ttft.js";

const POLL_MS = 1000;

let latest = null;
let heardAt = null;

function draw() {
  if (!latest) return;
  const lanes = lanesOf(latest);
  document.querySelector("main").hidden = false;
  fill("headlines", headlines(latest, lanes));
  fill("ttft", ttft(latest, lanes, byId("ttft").clientWidth));
  fill("flow", flow(latest, lanes, byId("flow").clientWidth));
  fill("queues", queues(latest, lanes));
  showBackends(latest, lanes);
  showTenants(latest);
  showRequests(latest, lanes);
}

async function poll() {
  if (document.hidden) await new Promise((wake) => addEventListener("visibilitychange", wake, { once: true }));
  const status = await read("status.json");
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (!status) return showLoss(heardAt);
  [latest, heardAt] = [status, new Date()];
  keepingRowsInPlace(() => {
    showState(status, lanesOf(status));
    showAccess(status.access);
    draw();
  });
}

addEventListener("resize", draw);
poll();
