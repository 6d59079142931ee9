// Accessors and text for the entries of the log. An entry is a screening, or a run of rejected requests.

const CONTROL_CHARACTER_PATTERN = /[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;
const SHORT_ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatCount = (count, noun, plural = `${noun}s`) => `${count} ${count === 1 ? noun : plural}`;

// Returns the status for an entry's verdict, which is also its CSS class. Inconclusive verdicts map to "rescan".
export function getStatus(entry) {
  return { ALARM: "alarm", clear: "clear" }[entry.verdict] ?? "rescan";
}

// Returns the alarms of all views, each with the name of its `view`.
export function listAlarms(entry) {
  return Object.entries(entry.views).flatMap(([view, { alarms }]) => alarms.map((alarm) => ({ ...alarm, view })));
}

// Returns [view, cause] for each view that is unreadable, unsuitable or missing.
export function listViewErrors(entry) {
  const causes = Object.entries(entry.views).map(([view, { operator_cause: cause }]) => [view, cause]);
  const missingViews = entry.missing.map((view) => [view || "one view", "No scan arrived"]);
  return [...causes.filter(([, cause]) => cause), ...missingViews];
}

export function formatRejection({ count, operator_cause: cause }) {
  return count > 1 ? `${cause} (${count} attempts)` : cause;
}

// Returns the text for an outcome, or for null, which is the result of a withdrawal.
export function formatOutcome(outcome) {
  if (!outcome) return "outcome withdrawn";
  if (outcome.resolution === "rescanned") return "scanned again";
  if (outcome.resolution === "bulk_closed") return "closed in bulk";
  return outcome.found ? "found something" : "found nothing";
}

// Returns whether two outcomes, of which either may be null, are equal apart from their time.
export function isSameOutcome(first, second) {
  return ["resolution", "found", "note"].every((key) => first?.[key] === second?.[key]);
}

// Makes the characters visible that would otherwise hide, break or reorder the text of a note.
export function escapeControlCharacters(text) {
  return text.replace(
    CONTROL_CHARACTER_PATTERN,
    (character) => SHORT_ESCAPES[character] ?? `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}
