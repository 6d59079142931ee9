// The cases tab: all open cases, oldest first, and the form with which a supervisor closes many of them at once.

import { fetchJson } from "./api.js";
import { createElement, getElement, renderIfChanged, setProperties, setText, setVisible } from "./dom.js";
import { formatCount } from "./entries.js";
import { createEntryRow, PAGE_SIZE, Pager } from "./entry_list.js";
import { getActiveTab } from "./navigation.js";
import { Query } from "./query.js";
import { notifyListeners, store } from "./store.js";

const BULK_CLOSE_TIMEOUT_MS = 60_000;

const query = new Query(({ offset }) => fetchJson("cases", { query: { state: "open", limit: PAGE_SIZE, offset } }));
const pager = new Pager("cases");
const checkedEntriesById = new Map();
// The request to confirm: { scope, caseCount, alarmCount, isSending? }. Its scope is fixed when the form opens, so that
// it includes no case that arrives afterwards.
let bulkClose = null;
let resultMessage = "";

export function renderCases() {
  const { screen } = store;
  if (getActiveTab() !== "cases") {
    checkedEntriesById.clear();
    bulkClose = null;
    resultMessage = "";
    if (screen) return; // without `screen`, rendering removes the old data
  }
  query.update({ offset: pager.offset }, screen?.version);
  const openCount = screen?.open_count ?? 0;
  setText("cases-title", screen ? formatCaseCounts(openCount, screen.open_alarm_count, "open case") : "");
  setVisible("cases-error", query.hasFailed || !store.isOnline);
  renderIfChanged("cases-list", query.data?.cases ?? [], (entries) => entries.map(createCaseRow));
  pager.render(query.data?.total ?? 0);

  setProperties(getElement("close-checked"), { disabled: !checkedEntriesById.size || Boolean(bulkClose) });
  setProperties(getElement("close-all"), { disabled: !openCount || Boolean(bulkClose) });
  setVisible("bulk-form", bulkClose);
  const countsText = bulkClose && formatCaseCounts(bulkClose.caseCount, bulkClose.alarmCount, "case");
  setText("bulk-prompt", bulkClose ? `Close ${countsText}, without a search?` : "");
  setProperties(getElement("bulk-submit"), { disabled: Boolean(bulkClose?.isSending) });
  setText("bulk-result", resultMessage);
}

function formatCaseCounts(caseCount, alarmCount, noun) {
  return formatCount(caseCount, noun) + (alarmCount ? `, with ${formatCount(alarmCount, "alarm")}` : "");
}

function createCaseRow(entry) {
  const checkbox = createElement("input", {
    type: "checkbox",
    ariaLabel: `Select ${entry.label}`,
    checked: checkedEntriesById.has(entry.id),
  });
  checkbox.onchange = () => {
    if (checkbox.checked) checkedEntriesById.set(entry.id, entry);
    else checkedEntriesById.delete(entry.id);
    notifyListeners();
  };
  return createEntryRow(entry, createElement("label", {}, checkbox));
}

function setBulkClose(request) {
  bulkClose = request;
  resultMessage = "";
  getElement("bulk-note").value = "";
  notifyListeners();
}

getElement("close-checked").onclick = () => {
  const entries = [...checkedEntriesById.values()];
  const alarmCount = entries.filter(({ verdict }) => verdict === "ALARM").length;
  setBulkClose({ scope: { ids: entries.map(({ id }) => id) }, caseCount: entries.length, alarmCount });
};
getElement("close-all").onclick = () => {
  const { now, open_count: caseCount, open_alarm_count: alarmCount } = store.screen;
  setBulkClose({ scope: { until: now }, caseCount, alarmCount });
};
getElement("bulk-cancel").onclick = () => setBulkClose(null);
getElement("bulk-form").onsubmit = async (event) => {
  event.preventDefault();
  const request = bulkClose;
  request.isSending = true;
  notifyListeners();
  try {
    const json = { ...request.scope, note: getElement("bulk-note").value.trim() };
    const { closed } = await fetchJson("cases/close", { method: "POST", json, timeoutMs: BULK_CLOSE_TIMEOUT_MS });
    checkedEntriesById.clear();
    bulkClose = null;
    resultMessage = `${formatCount(closed, "case")} closed in bulk.`;
  } catch {
    request.isSending = false;
    resultMessage = "The service did not confirm it. The cases below are still open, so try again.";
  }
  notifyListeners();
};
