// Reads the page's data from the gateway.

import { keyHeaders, rejectKey } from "./key.js";

const PATIENCE_MS = 4000;

/** Returns null if there is no answer. */
export async function read(path, patienceMs = PATIENCE_MS) {
  try {
    const headers = keyHeaders();
    const reply = await fetch(`page/${path}`, { headers, signal: AbortSignal.timeout(patienceMs) });
    if (reply.status === 401 && headers.authorization) {
      rejectKey();
      return read(path, patienceMs);
    }
    return reply.ok ? await reply.json() : null;
  } catch {
    return null;
  }
}
