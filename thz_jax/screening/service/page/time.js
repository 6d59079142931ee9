// Compares and formats times. All formats use the browser's locale and time zone.

const DURATION_UNITS = [["d", 86400], ["h", 3600], ["min", 60]];
const DATE_OPTIONS = { day: "numeric", month: "short" };
const TIME_OPTIONS = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

function createFormatter(options) {
  const format = new Intl.DateTimeFormat([], options);
  return (time) => format.format(new Date(time));
}

export const formatDate = createFormatter(DATE_OPTIONS);
export const formatTime = createFormatter(TIME_OPTIONS);
export const formatDateTime = createFormatter({ ...DATE_OPTIONS, ...TIME_OPTIONS, year: "numeric", second: "2-digit" });

// Returns whether less than `durationMs` has elapsed since the `Date.now()` value `startMs`.
// The difference is absolute, so that setting the system clock back does not extend the duration.
export const isWithin = (startMs, durationMs) => Math.abs(Date.now() - startMs) < durationMs;

export function formatAge(ageS) {
  const [unit, unitS] = DURATION_UNITS.find(([, durationS]) => ageS >= durationS) ?? ["s", 1];
  return `${Math.max(0, Math.floor(ageS / unitS))} ${unit} ago`;
}

// Returns the local time as YYYY-MM-DDTHH:MM, which is the value format of a datetime-local input.
export function formatLocalIsoTime(time) {
  const date = new Date(time);
  return new Date(date.getTime() - 60_000 * date.getTimezoneOffset()).toISOString().slice(0, 16);
}
