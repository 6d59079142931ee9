// The lane tab: the live verdict or the entry that the operator called up, and the bar that keeps the live one visible.

import { createElement, getElement, renderIfChanged, setProperties, setText, setVisible } from "./dom.js";
import { capitalize, formatRejection, getStatus, listAlarms, listViewErrors } from "./entries.js";
import { getActiveTab, openEntry } from "./navigation.js";
import { renderOutcomeForm } from "./outcome_form.js";
import { renderOutlines } from "./outline.js";
import { getLiveStatus, selectEntry, store } from "./store.js";
import { formatAge } from "./time.js";

const DIM_AFTER_S = 60;
const DETAILS_FONT_SCALES = [1, 0.85, 0.7, 0.6, 0.5];
const RESCAN_INSTRUCTION = "Scan again, or search by hand";

let fittedDetailsSize = "";

// Returns the display for the latest request: { status, instruction, entry?, notes?, ageS?, isDimmed? }.
// `status` is the banner's text and its CSS class.
function buildLiveDisplay() {
  if (store.isOnline === null) return { status: "wait", instruction: "Connecting" };
  if (!store.isOnline) {
    const cause = store.errorStatus ? "The service reports an error." : "The service does not answer.";
    const notes = [cause, "Screen people by hand until it is back."];
    return { status: "offline", instruction: "Nobody is being screened", notes };
  }
  const { screening: entry, age_s: ageS, ready: isReady } = store.screen;
  const status = getLiveStatus();
  const notes = listLiveNotes(status);
  if (status === "pending") return { status: "wait", instruction: "The scan is being checked", notes };
  if (status === "standby") {
    if (!isReady) return { status: "wait", instruction: "The service is not ready", notes };
    return { status, instruction: "Waiting for the next scan", notes };
  }
  const instruction = entry ? formatInstruction(entry) : RESCAN_INSTRUCTION;
  const isDimmed = status !== "clear" && (ageS > DIM_AFTER_S || Boolean(entry?.outcome));
  return { status, instruction, entry, notes, ageS, isDimmed };
}

function listLiveNotes(status) {
  const { screening: entry, message, late: lateEntry, age_s: ageS } = store.screen;
  const notes = [];
  const lastLabel = store.screen.last_label ?? entry?.label;
  if (status === "standby" && lastLabel) notes.push(`The last person was ${lastLabel}, ${formatAge(ageS)}.`);
  if (message && status !== "rescan") notes.push(`A later scan was not checked. ${message}.`);
  if (message && status === "rescan" && message !== entry?.rejection?.operator_cause) notes.push(`${message}.`);
  if (lateEntry) notes.push(`${lateEntry.label} arrived late${lateEntry.is_open ? ", and is an open case" : ""}.`);
  return notes;
}

function formatInstruction(entry) {
  const status = getStatus(entry);
  if (status === "clear") return "Nothing found";
  if (status === "rescan") return RESCAN_INSTRUCTION;
  const alarmCount = listAlarms(entry).length;
  const instruction = alarmCount > 1 ? `Search ${alarmCount} places` : "Search here";
  return listViewErrors(entry).length ? `${instruction}, then all over` : instruction;
}

// A selected entry has its own grey status, so that it cannot be mistaken for the person in the scanner.
function buildSelectedDisplay(entry) {
  const instruction = {
    alarm: `Alarm. ${formatInstruction(entry)}`,
    rescan: formatInstruction(entry),
    clear: "This person did not alarm",
  }[getStatus(entry)];
  const ageS = store.isOnline ? (Date.parse(store.screen.now) - Date.parse(entry.time)) / 1000 : undefined;
  return { status: "earlier", instruction, entry, ageS };
}

export function renderLane() {
  const { selectedEntry } = store;
  const liveDisplay = buildLiveDisplay();
  const showsLive = !selectedEntry || (selectedEntry.id === liveDisplay.entry?.id && liveDisplay.status !== "clear");
  const display = showsLive ? liveDisplay : buildSelectedDisplay(selectedEntry);
  const { status, instruction, entry, notes, ageS } = display;

  setVisible("live-bar", !store.needsSignIn && !(showsLive && getActiveTab() === "lane"));
  renderStatus("live-bar", "live-", liveDisplay);
  renderStatus("lane", "", display);
  const elapsedFraction = status === "clear" ? ageS / store.screen.clear_s : 0;
  getElement("banner").style.setProperty("--elapsed-fraction", elapsedFraction);
  setText("instruction", instruction);
  renderOutlines(store.screen?.views, entry);
  renderOutcomeForm(status === "clear" ? null : entry);
  setVisible("search-button", status === "clear");
  setText("search-button", status === "clear" ? `Record a search of ${entry.label}` : "");
  getElement("search-button").onclick = () => openEntry(entry);
  const hasNewDetails = renderIfChanged("details", [entry, notes, status === "clear"], createDetailItems);
  shrinkDetailsToFit(hasNewDetails);
}

// Fills the banner or the live bar, whose elements have the same ids apart from `idPrefix`.
function renderStatus(containerId, idPrefix, { status, entry, ageS, isDimmed }) {
  setProperties(getElement(containerId), { className: isDimmed ? `${status} dimmed` : status });
  setProperties(getElement(`${idPrefix}status-icon`).firstChild.href, { baseVal: `#icon-${status}` });
  setText(`${idPrefix}status`, status.toUpperCase());
  setText(`${idPrefix}number`, entry?.label ?? "");
  setText(`${idPrefix}age`, ageS === undefined ? "" : formatAge(ageS));
}

// Reduces the font size until the list does not overflow, since the operator could miss a region that is scrolled away.
// If the smallest font is not enough, the class `compact` hides all of an alarm but its body region.
function shrinkDetailsToFit(hasNewDetails) {
  const list = getElement("details");
  const getSize = () => `${list.clientWidth} ${list.clientHeight} ${getElement("lane").clientHeight}`;
  if (!hasNewDetails && getSize() === fittedDetailsSize) return;
  const overflows = () => list.scrollHeight > list.clientHeight;
  list.classList.remove("compact");
  for (const scale of DETAILS_FONT_SCALES) {
    list.style.setProperty("--font-scale", scale);
    if (!overflows()) break;
  }
  list.classList.toggle("compact", overflows());
  fittedDetailsSize = getSize();
}

function createDetailItem(className, badge, title, description) {
  return createElement(
    "li",
    { className },
    createElement("i", {}, badge),
    createElement("b", {}, title),
    createElement("span", {}, description),
  );
}

function createDetailItems([entry, notes = [], isLiveClear]) {
  const noteItems = notes.map((note) => createElement("li", { className: "note" }, note));
  if (!entry) return noteItems;
  const clearItems = (isLiveClear ? Object.keys(entry.views) : []).map((view) =>
    createDetailItem("clear-item", "✓", capitalize(view), "Checked, and no alarm"),
  );
  const alarmItems = listAlarms(entry).map(({ view, place: bodyRegion, full_name: name }, index) => {
    const title = capitalize(bodyRegion || `see the ${view} view`);
    return createDetailItem("alarm-item", index + 1, title, `${capitalize(view)} · looks like: ${name}`);
  });
  const errorItems = listViewErrors(entry).map(([view, cause]) =>
    createDetailItem("error-item", "?", `${capitalize(view)} not checked`, cause),
  );
  if (entry.rejection) {
    errorItems.push(createDetailItem("error-item", "?", "Not checked", formatRejection(entry.rejection)));
  }
  return [...clearItems, ...alarmItems, ...errorItems, ...noteItems];
}

getElement("live-bar").onclick = () => openEntry(null);
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && getActiveTab() === "lane") selectEntry(null);
});
