// Selects the tab by the URL fragment, and opens an entry from a list in the lane tab.

import { selectEntry, store } from "./store.js";
import { isWithin } from "./time.js";

export const TABS = ["lane", "cases", "history"];
const DOUBLE_TAP_MS = 500;

let entryOpenedMs = 0;

// Returns the name of the visible tab, or null while the page prompts for the token.
export function getActiveTab() {
  if (store.needsSignIn) return null;
  return TABS.find((tab) => location.hash === `#${tab}`) ?? "lane";
}

// Shows `entry` in the lane tab, or the live verdict if it is null.
export function openEntry(entry) {
  entryOpenedMs = Date.now();
  location.hash = "";
  selectEntry(entry);
}

// `openEntry` puts other buttons under the finger, which the second tap of a double tap must not press.
export const shouldIgnoreTaps = () => isWithin(entryOpenedMs, DOUBLE_TAP_MS);
