// The buttons, keys and note with which the operator records or withdraws the outcome of the entry on display.

import { getElement, setProperties, setText, setVisible } from "./dom.js";
import { formatOutcome, getStatus, isSameOutcome } from "./entries.js";
import { getActiveTab } from "./navigation.js";
import { enqueueWrite, getPendingWrite } from "./outbox.js";
import { selectEntry, store } from "./store.js";
import { isWithin } from "./time.js";

const INPUT_DELAY_MS = 700; // an input this soon after the entry changed was meant for its previous state
const OUTCOMES_BY_KEY = {
  y: { resolution: "searched", found: true },
  n: { resolution: "searched", found: false },
  r: { resolution: "rescanned", found: null },
};

const noteInput = getElement("note");
const outcomeButtons = [...getElement("outcomes").children];
const withdrawButton = getElement("withdraw-button");

let formEntry = null;
let formOutcome = null; // the outcome of `formEntry` once its pending write is stored
let changedMs = 0;

export function renderOutcomeForm(entry) {
  const pendingWrite = entry && getPendingWrite(entry.id);
  const outcome = pendingWrite ? pendingWrite.outcome : (entry?.outcome ?? null);
  const isNewEntry = entry?.id !== formEntry?.id;
  const hasNewOutcome = !isSameOutcome(outcome, formOutcome);
  // The delay applies only to changes that the operator did not make: a new live verdict, or another screen's outcome.
  if (isNewEntry) changedMs = store.selectedEntry ? 0 : Date.now();
  else if (hasNewOutcome && !pendingWrite) changedMs = Date.now();
  if (isNewEntry || hasNewOutcome) noteInput.value = outcome?.note ?? "";
  formEntry = entry;
  formOutcome = outcome;

  setVisible("outcome-form", entry);
  setText("outcome-prompt", entry ? formatPrompt(entry, pendingWrite) : "");
  const isDelayed = !entry || isWithin(changedMs, INPUT_DELAY_MS);
  for (const button of outcomeButtons) {
    const { resolution, found } = OUTCOMES_BY_KEY[button.value];
    const isApplicable = resolution === "searched" || (entry && getStatus(entry) === "rescan");
    const isRecorded = resolution === entry?.outcome?.resolution && found === entry.outcome.found;
    setProperties(button, { hidden: !isApplicable, disabled: isDelayed, ariaPressed: String(isRecorded) });
  }
  setProperties(withdrawButton, { disabled: isDelayed || !outcome });
  for (const label of getElement("outcome-form").querySelectorAll(".entry-label")) {
    setProperties(label, { textContent: entry?.label ?? "" });
  }
}

function formatPrompt({ label, outcome }, pendingWrite) {
  if (pendingWrite) return `Saving for ${label}: ${formatOutcome(pendingWrite.outcome)}`;
  if (outcome) return `Recorded for ${label}: ${formatOutcome(outcome)}`;
  return `Did the search of ${label} find anything?`;
}

function submitOutcome({ resolution, found }) {
  const outcome = { resolution, found, note: noteInput.value.trim() };
  if (!isSameOutcome(outcome, formOutcome)) enqueueWrite(formEntry, outcome);
}

for (const button of outcomeButtons) button.onclick = () => submitOutcome(OUTCOMES_BY_KEY[button.value]);
withdrawButton.onclick = () => enqueueWrite(formEntry, null);
// Writing a note calls the entry up, so that the next person does not replace it.
noteInput.onfocus = () => selectEntry(formEntry);
noteInput.onkeydown = ({ key }) => {
  if (key === "Enter" && formOutcome) submitOutcome(formOutcome);
  if (key === "Enter" || key === "Escape") noteInput.blur();
};
addEventListener("keydown", ({ key, target, repeat, ctrlKey, altKey, metaKey }) => {
  if (getActiveTab() !== "lane" || target === noteInput || repeat || ctrlKey || altKey || metaKey) return;
  [...outcomeButtons, withdrawButton].find(({ value, hidden }) => !hidden && value === key?.toLowerCase())?.click();
});
