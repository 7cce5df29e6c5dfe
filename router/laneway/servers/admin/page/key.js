// The admin key, which shows tenants, spending and requests. It is kept only for this tab.

import { fill } from "./dom.js";

const STORED_AS = `laneway admin key ${location.pathname}`;
const HIDDEN = "Tenants, spending and recent requests are hidden, since this port is not on loopback.";
const form = document.getElementById("unlock");
const field = form.elements.key;

export function keyHeaders() {
  const key = sessionStorage.getItem(STORED_AS);
  return key ? { authorization: `Bearer ${key}` } : {};
}

export function rejectKey() {
  sessionStorage.removeItem(STORED_AS);
  fill("key-error", "That is not the admin key.");
}

export function showAccess(access) {
  const remedy =
    access === "needs_admin"
      ? "To see them, add `admin` to the configuration."
      : !isSecureContext && "This page has no TLS, so the key would cross the network in clear.";
  document.getElementById("locked").hidden = access === "full";
  form.hidden = access !== "needs_key";
  fill("locked-why", HIDDEN, " ", remedy);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const key = field.value.trim();
  field.value = "";
  fill("key-error");
  if (/^[ -~]+$/.test(key)) sessionStorage.setItem(STORED_AS, key);
  else rejectKey();
});
