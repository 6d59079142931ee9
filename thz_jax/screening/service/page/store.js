// Polls `GET /screen`, and holds the state that the tabs share. The service decides what is live and what is open.

import { fetchJson } from "./api.js";
import { isWithin } from "./time.js";

const POLL_INTERVAL_MS = 200;
const MAX_CLEAR_AGE_AT_RECONNECT_S = 1;
const ENDED_CLEAR_STORAGE_KEY = "thz-ended-clear";

export const store = {
  screen: null, // the last successful response to GET /screen
  isOnline: null, // null until the first request completes
  errorStatus: undefined, // the HTTP status of the last failed poll, or undefined if it had no response
  needsSignIn: false, // set by status 401, and reset only by a successful response
  selectedEntry: null, // the entry that the operator called up; it stays until the operator leaves it
};

const listeners = [];
let receivedMs = 0;
let writeCount = 0;

export const subscribe = (listener) => listeners.push(listener);

export function notifyListeners() {
  for (const listener of listeners) listener();
}

// Calls up `entry`, or returns to the live verdict if it is null.
export function selectEntry(entry) {
  store.selectedEntry = entry;
  notifyListeners();
}

// Shows the `entry` that a write returned, without waiting for the next poll.
export function applyWrittenEntry(entry) {
  writeCount += 1;
  if (store.screen?.screening?.id === entry.id) store.screen.screening = entry;
  if (store.selectedEntry?.id === entry.id) store.selectedEntry = entry;
}

// Returns the service's status, but "standby" for a clear verdict that this page has stopped showing.
export function getLiveStatus() {
  const { status, arrival, age_s: ageS, clear_s: clearS } = store.screen;
  if (status !== "clear") return status;
  if (!isWithin(receivedMs, 1000 * (clearS - ageS))) endClearVerdict();
  return sessionStorage.getItem(ENDED_CLEAR_STORAGE_KEY) === arrival ? "standby" : "clear";
}

function endClearVerdict() {
  if (store.screen?.status === "clear") sessionStorage.setItem(ENDED_CLEAR_STORAGE_KEY, store.screen.arrival);
}

// While the page is offline another person can enter the scanner, so the current clear verdict ends for good.
function markOffline() {
  endClearVerdict();
  store.isOnline = false;
}

function applyScreen(screen, requestedId) {
  const wasOffline = store.isOnline === false;
  Object.assign(store, { screen, isOnline: true, needsSignIn: false });
  receivedMs = Date.now();
  if (wasOffline && screen.age_s > MAX_CLEAR_AGE_AT_RECONNECT_S) endClearVerdict();
  if (requestedId && requestedId === store.selectedEntry?.id) store.selectedEntry = screen.selected;
}

export async function pollScreen() {
  const requestedId = store.selectedEntry?.id;
  const initialWriteCount = writeCount;
  try {
    const screen = await fetchJson("screen", { query: { selected: requestedId } });
    // A response that overlaps a write may predate it.
    if (writeCount === initialWriteCount) applyScreen(screen, requestedId);
  } catch (error) {
    markOffline();
    if (error.status === 401) Object.assign(store, { screen: null, selectedEntry: null, needsSignIn: true });
    store.errorStatus = error.status;
  }
  setTimeout(pollScreen, POLL_INTERVAL_MS);
  notifyListeners();
}

// A hidden page or a sleeping tablet stops polling, and must not show a stale verdict when it resumes.
document.addEventListener("visibilitychange", () => {
  markOffline();
  notifyListeners();
});
