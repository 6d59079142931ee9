// Sends outcomes to the service, and retries and reports each one until the log has it. The queue survives a reload.
//
// A write is { id, label, outcome, revision, supersededOutcomes, createdMs, hasFailed?, error? }. Its `outcome` is null
// for a withdrawal. `revision` is that of the entry which the operator saw, so a retry cannot overwrite a later one.
// `error` is set if the write can never succeed.

import { fetchJson } from "./api.js";
import { createElement, renderIfChanged } from "./dom.js";
import { formatOutcome, isSameOutcome } from "./entries.js";
import { applyWrittenEntry, notifyListeners, store } from "./store.js";
import { isWithin } from "./time.js";

const STORAGE_KEY = "thz-outbox";
const RETRY_INTERVAL_MS = 1000;
const REPORT_DELAY_MS = 1000; // a write that is slower is reported as not stored, even before it fails
const PERMANENT_ERROR_STATUSES = [400, 404, 409, 422];

const writesById = new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? []);
const sendingIds = new Set();

// Returns the write for this entry id that is still being sent, if any.
export function getPendingWrite(id) {
  const write = writesById.get(id);
  return write?.error ? undefined : write;
}

// Records `outcome` for `entry`, or withdraws its outcome if `outcome` is null.
export function enqueueWrite(entry, outcome) {
  const { id, label, revision } = entry;
  const pendingWrite = getPendingWrite(id);
  const supersededOutcomes = pendingWrite ? [...pendingWrite.supersededOutcomes, pendingWrite.outcome] : [];
  writesById.set(id, { id, label, outcome, revision, supersededOutcomes, createdMs: Date.now() });
  sendUntilSettled(id);
  persistWrites();
  notifyListeners();
}

function persistWrites() {
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...writesById]));
}

function removeWrite(id) {
  writesById.delete(id);
  persistWrites();
}

// Updates the pending write for `entry`, if the log has a newer revision than the one that the write expects.
export function reconcileWrite(entry) {
  const write = getPendingWrite(entry.id);
  if (!write || entry.revision <= write.revision) return;
  if (isSameOutcome(entry.outcome, write.outcome)) {
    writesById.delete(entry.id); // it is stored, and only the response was lost
  } else if (write.supersededOutcomes.some((outcome) => isSameOutcome(entry.outcome, outcome))) {
    write.revision = entry.revision; // the operator corrected an outcome that was stored after all
  } else {
    write.error = `Another screen was first: ${formatOutcome(entry.outcome)}.`;
  }
  persistWrites();
}

function sendWrite({ id, outcome, revision }) {
  const path = `screenings/${encodeURIComponent(id)}/outcome`;
  if (!outcome) return fetchJson(path, { method: "DELETE", query: { expected_revision: revision } });
  const { resolution, found, note } = outcome;
  const json = { resolution, found: found ?? undefined, note, expected_revision: revision };
  return fetchJson(path, { method: "POST", json });
}

// Sends the current write for `id` until none is pending. There is at most one request at a time for an entry.
async function sendUntilSettled(id) {
  if (sendingIds.has(id)) return;
  sendingIds.add(id);
  for (let write = getPendingWrite(id); write; write = getPendingWrite(id)) {
    const { revision } = write;
    let shouldBackOff = false;
    try {
      const entry = await sendWrite(write);
      applyWrittenEntry(entry);
      if (writesById.get(id) === write) removeWrite(id);
      reconcileWrite(entry);
    } catch ({ status, body }) {
      if (body?.current?.revision > revision) {
        applyWrittenEntry(body.current);
        reconcileWrite(body.current);
      } else if (PERMANENT_ERROR_STATUSES.includes(status)) {
        write.error = "The service rejected it.";
      } else {
        write.hasFailed = shouldBackOff = true;
      }
      persistWrites();
    }
    notifyListeners();
    if (shouldBackOff) await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
  }
  sendingIds.delete(id);
}

export function renderOutbox() {
  const writes = store.needsSignIn ? [] : [...writesById.values()];
  const reportedWrites = writes.filter(
    ({ error, hasFailed, createdMs }) => error || hasFailed || !isWithin(createdMs, REPORT_DELAY_MS),
  );
  renderIfChanged("unsaved", reportedWrites, () => reportedWrites.map(createWriteItem));
}

function createWriteItem({ id, label, outcome, error }) {
  const description = `${label}, ${formatOutcome(outcome)}.`;
  if (!error) return createElement("li", {}, `Not stored yet: ${description} Trying again.`);
  const dismissButton = createElement("button", { onclick: () => removeWrite(id) }, "OK");
  return createElement("li", {}, createElement("span", {}, `Not stored: ${description} ${error}`), dismissButton);
}

for (const id of writesById.keys()) sendUntilSettled(id);
