// The row of the oldest open cases above the lane. It never scrolls: a link counts the cases that do not fit.

import { fetchJson } from "./api.js";
import { createElement, getElement, getRemPx, renderIfChanged, setProperties, setVisible } from "./dom.js";
import { capitalize, getStatus } from "./entries.js";
import { getActiveTab } from "./navigation.js";
import { Query } from "./query.js";
import { selectEntry, store } from "./store.js";
import { formatTime } from "./time.js";

const MAX_SLOTS = 12;
const MIN_SLOT_WIDTH_REM = 6.5;

const query = new Query(() => fetchJson("cases", { query: { state: "open", limit: MAX_SLOTS } }));
let listedEntries = [];

export function renderCaseStrip() {
  query.update({}, store.screen?.version);
  setVisible("case-strip", getActiveTab() === "lane");
  const strip = getElement("case-strip");
  const slotCount = Math.max(2, Math.min(MAX_SLOTS, Math.floor(innerWidth / (MIN_SLOT_WIDTH_REM * getRemPx()))));
  strip.style.setProperty("--slot-count", slotCount);

  const { cases: openEntries = [], total = 0 } = query.data ?? {};
  listedEntries = keepSelectedEntry(openEntries);
  const fitsAll = total === openEntries.length && listedEntries.length <= slotCount;
  const visibleEntries = fitsAll ? listedEntries : listedEntries.slice(0, slotCount - 1);
  const overflowCount = total - visibleEntries.filter(({ id }) => openEntries.some((entry) => entry.id === id)).length;
  renderIfChanged("case-strip", [visibleEntries, overflowCount, Boolean(query.data)], createSlots);
  for (const button of strip.querySelectorAll("button")) {
    setProperties(button, { ariaPressed: String(button.value === store.selectedEntry?.id) });
  }
}

// Returns `openEntries`, with the selected entry at its previous index even if it has been closed. Otherwise the row
// would shift just as the operator reaches for the next case.
function keepSelectedEntry(openEntries) {
  const { selectedEntry } = store;
  const isSelected = ({ id }) => id === selectedEntry?.id;
  const previousIndex = listedEntries.findIndex(isSelected);
  if (previousIndex < 0 || openEntries.some(isSelected)) return openEntries;
  return openEntries.toSpliced(previousIndex, 0, selectedEntry);
}

function createSlots([entries, overflowCount, isLoaded]) {
  if (!entries.length) return isLoaded ? [createElement("p", {}, "No open cases")] : [];
  const buttons = entries.map(createCaseButton);
  return overflowCount ? [...buttons, createElement("a", { href: "#cases" }, `+${overflowCount} more`)] : buttons;
}

function createCaseButton(entry) {
  const status = entry.is_open ? getStatus(entry) : "closed";
  return createElement(
    "button",
    { className: status, value: entry.id, onclick: () => selectEntry(entry) },
    createElement("b", {}, entry.label),
    createElement("small", {}, `${capitalize(status)} ${formatTime(entry.time)}`),
  );
}
