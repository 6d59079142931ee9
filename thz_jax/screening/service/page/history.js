// The history tab: the totals, the alarm rate and the entries of a time range, and their download.

import { fetchJson, sendRequest } from "./api.js";
import { formatPercent, renderChart } from "./chart.js";
import { createElement, getElement, renderIfChanged, setProperties, setText, setVisible } from "./dom.js";
import { capitalize, formatCount } from "./entries.js";
import { createEntryRow, PAGE_SIZE, Pager } from "./entry_list.js";
import { getActiveTab } from "./navigation.js";
import { Query } from "./query.js";
import { notifyListeners, store } from "./store.js";
import { formatDateTime, formatLocalIsoTime } from "./time.js";

const QUERY_TIMEOUT_MS = 20_000;
const DOWNLOAD_TIMEOUT_MS = 600_000;
const MIN_REFRESH_INTERVAL_MS = 2000;
const MAX_REFRESH_INTERVAL_MS = 30_000; // a range that ends now moves even if the log does not change
const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;
// `key` names a count of `GET /overview` and a filter of `GET /history`. `base` is the denominator of the percentage.
const TILES = [
  { key: "people", title: "people" },
  { key: "alarms", title: "alarms", base: "people" },
  { key: "not_judged", title: "not checked", base: "people" },
  { key: "rejected", title: "rejected requests" },
  { key: "open", title: "still open" },
  { key: "found", title: "found something", base: "searches" },
  { key: "nothing_found", title: "found nothing", base: "searches" },
  { key: "missed_threats", title: "missed threats" },
  { key: "rescanned", title: "scanned again" },
  { key: "bulk_closed", title: "closed in bulk" },
];

const query = new Query(fetchHistory, MIN_REFRESH_INTERVAL_MS);
const pager = new Pager("history");
const rangeButtons = [...getElement("time-ranges").children];
let rangeName = "24"; // the `value` of a range button: a number of hours, or "custom"
let filter = "all";

// Sends a GET request with the browser's time zone, or with its current UTC offset if the service lacks that zone.
async function sendLocalTimeRequest(path, parameters, timeoutMs) {
  try {
    return await sendRequest(path, { query: { ...parameters, timezone: TIME_ZONE }, timeoutMs });
  } catch (error) {
    if (error.status !== 422) throw error;
    const utcOffsetS = -60 * new Date().getTimezoneOffset();
    return sendRequest(path, { query: { ...parameters, utc_offset_s: utcOffsetS }, timeoutMs });
  }
}

// The list uses the range that the overview resolved, so that both count the same entries.
async function fetchHistory({ range, filter, offset }) {
  const overview = await (await sendLocalTimeRequest("overview", range, QUERY_TIMEOUT_MS)).json();
  const listQuery = { since: overview.since, until: overview.until, filter, offset, limit: PAGE_SIZE };
  const { entries, total } = await fetchJson("history", { query: listQuery, timeoutMs: QUERY_TIMEOUT_MS });
  return { overview, entries, total };
}

// Returns the query parameters of the chosen range, or null if it ends before it starts. An empty input sets no bound.
function getRange() {
  // A range stops moving after the first page, since otherwise new entries would push rows on to the next page.
  if (pager.offset && query.data) return { since: query.data.overview.since, until: query.data.overview.until };
  if (rangeName !== "custom") return { hours: rangeName };
  const [since, until] = ["since", "until"].map((id) => new Date(getElement(id).value).toJSON() ?? undefined);
  return since && until && since >= until ? null : { since, until };
}

export function renderHistory() {
  if (store.screen && getActiveTab() !== "history") return; // without `screen`, rendering removes the old data
  const range = getRange();
  const intervalIndex = Math.floor(Date.now() / MAX_REFRESH_INTERVAL_MS);
  const version = range && store.screen ? `${store.screen.version} ${intervalIndex}` : undefined;
  query.update({ range, filter, offset: pager.offset }, version);
  const { overview = null, entries = null, total = 0 } = query.data ?? {};

  for (const button of rangeButtons) setProperties(button, { ariaPressed: String(button.value === rangeName) });
  setVisible("custom-range", rangeName === "custom");
  setVisible("range-error", !range);
  setVisible("history-error", query.hasFailed || !store.isOnline);
  setText("range", overview ? formatRange(overview) : "");
  setProperties(getElement("download-button"), { disabled: !query.isCurrent });
  renderIfChanged("totals", [overview?.total, filter], createTiles);
  renderChart(overview);
  setText("history-title", capitalize(TILES.find(({ key }) => key === filter)?.title ?? "all entries"));
  renderIfChanged("history-list", entries, createHistoryRows);
  pager.render(total);
}

function formatRange({ since, until }) {
  return `${formatDateTime(since)} to ${formatDateTime(until)} (${TIME_ZONE})`;
}

function createTiles([counts, activeFilter]) {
  if (!counts) return [];
  return TILES.map(({ key, title, base }) => {
    const baseText = base === "searches" ? formatCount(counts.searches, "search", "searches") : base;
    return createElement(
      "button",
      {
        value: key,
        className: key === "missed_threats" && counts[key] ? "critical" : "",
        ariaPressed: String(key === activeFilter),
        onclick: () => setSelection(rangeName, key === filter ? "all" : key),
      },
      createElement("b", {}, counts[key]),
      createElement("span", {}, title),
      createElement("small", {}, counts[base] ? `${formatPercent(counts[key], counts[base])} of ${baseText}` : ""),
    );
  });
}

function createHistoryRows(entries) {
  if (!entries) return [];
  if (!entries.length) return [createElement("li", {}, "None in this range.")];
  return entries.map((entry) => createEntryRow(entry));
}

function setSelection(newRangeName, newFilter) {
  rangeName = newRangeName;
  filter = newFilter;
  pager.offset = 0;
  notifyListeners();
}

// The file is fetched by script, because a link cannot send the Authorization header.
async function downloadCsv() {
  const { since, until } = query.data.overview;
  try {
    const parameters = { since, until, rows: "people" };
    const response = await sendLocalTimeRequest("screenings.csv", parameters, DOWNLOAD_TIMEOUT_MS);
    const fileName = `screenings_${[since, until].map(formatLocalIsoTime).join("_").replaceAll(":", "")}.csv`;
    const link = createElement("a", { href: URL.createObjectURL(await response.blob()), download: fileName });
    link.click();
    URL.revokeObjectURL(link.href);
    setVisible("download-error", false);
  } catch {
    setVisible("download-error", true);
  }
}

for (const button of rangeButtons) {
  button.onclick = () => {
    if (button.value === "custom" && !getElement("since").value) {
      getElement("since").value = formatLocalIsoTime(new Date().setHours(0, 0, 0, 0));
      getElement("until").value = formatLocalIsoTime(new Date().setHours(24, 0, 0, 0));
    }
    setSelection(button.value, filter);
  };
}
getElement("custom-range").oninput = () => setSelection("custom", filter);
getElement("download-button").onclick = downloadCsv;
