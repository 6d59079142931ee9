// The rows and the pagination of the lists in the cases and history tabs.

import { createElement, getElement, setProperties, setText, setVisible } from "./dom.js";
import {
  capitalize,
  escapeControlCharacters,
  formatOutcome,
  formatRejection,
  getStatus,
  listAlarms,
  listViewErrors,
} from "./entries.js";
import { openEntry } from "./navigation.js";
import { notifyListeners } from "./store.js";
import { formatDateTime } from "./time.js";

export const PAGE_SIZE = 50;

// Returns a list item whose button opens `entry`. The `controls` precede the button.
export function createEntryRow(entry, ...controls) {
  const { label, time, verdict, model, outcome } = entry;
  // Only the live verdict is green, so that an earlier person's cannot be mistaken for it.
  const pillStatus = getStatus(entry) === "clear" ? "earlier" : getStatus(entry);
  const modelText = model ? `${model.name} ${model.checksum}, threshold ${Number(model.threshold.toPrecision(4))}` : "";
  const button = createElement(
    "button",
    { onclick: () => openEntry(entry), title: entry.id },
    createElement("b", { className: "label" }, label),
    createElement("time", { dateTime: time }, formatDateTime(time)),
    createElement("span", { className: `pill ${pillStatus}` }, verdict.toUpperCase()),
    createElement("span", { className: "summary" }, formatSummary(entry)),
    createElement("small", { className: "model" }, modelText),
    createElement("b", { className: "outcome" }, formatCaseState(entry)),
    createElement("span", { className: "outcome-note" }, escapeControlCharacters(outcome?.note ?? "")),
  );
  return createElement("li", {}, ...controls, button);
}

function formatSummary(entry) {
  if (entry.rejection) return formatRejection(entry.rejection);
  const alarmTexts = listAlarms(entry).map(({ place, view, full_name: name }) => `${place || view}: ${name}`);
  const errorTexts = listViewErrors(entry).map(([view, cause]) => `${view}: ${cause}`);
  return [...alarmTexts, ...errorTexts].map(capitalize).join("; ");
}

function formatCaseState({ verdict, outcome, is_open: isOpen }) {
  if (!outcome) return isOpen ? "Open" : "";
  return verdict === "clear" && outcome.found ? "Missed threat" : capitalize(formatOutcome(outcome));
}

// Controls the element `${name}-pager`, which contains two buttons and the text `${name}-page`.
export class Pager {
  offset = 0;
  #name;
  #previousButton;
  #nextButton;

  constructor(name) {
    this.#name = name;
    [this.#previousButton, this.#nextButton] = getElement(`${name}-pager`).querySelectorAll("button");
    this.#previousButton.onclick = () => this.#moveBy(-PAGE_SIZE);
    this.#nextButton.onclick = () => this.#moveBy(PAGE_SIZE);
  }

  // `total` is the number of rows on all pages. If it has dropped below `offset`, the last page is selected.
  render(total) {
    if (this.offset >= total) this.offset = PAGE_SIZE * Math.max(0, Math.ceil(total / PAGE_SIZE) - 1);
    const end = Math.min(this.offset + PAGE_SIZE, total);
    setVisible(`${this.#name}-pager`, total > PAGE_SIZE);
    setText(`${this.#name}-page`, `${this.offset + 1}–${end} of ${total}`);
    setProperties(this.#previousButton, { disabled: this.offset === 0 });
    setProperties(this.#nextButton, { disabled: end === total });
  }

  #moveBy(rowCount) {
    this.offset += rowCount;
    notifyListeners();
    getElement(`${this.#name}-list`).scrollIntoView({ block: "start" });
  }
}
