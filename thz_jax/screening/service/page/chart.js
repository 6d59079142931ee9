// The bar chart of the alarm rate. On a narrow screen a bar covers several periods, so that its labels stay readable.

import { createElement, getElement, getRemPx, renderIfChanged, setText } from "./dom.js";
import { formatCount } from "./entries.js";
import { formatDate, formatDateTime, formatTime } from "./time.js";

const DAY_S = 86400;
const PERIOD_UNITS = [["day", DAY_S], ["hour", 3600], ["minute", 60]];
const MIN_AXIS_ALARM_RATE = 0.05;
const MIN_COLUMN_WIDTH_REM = 2.55;
const MIN_COLUMN_WIDTH_PX = 44;

export const formatPercent = (count, total) => `${Math.round((100 * count) / total)}%`;

// `overview` is the response to `GET /overview`, or null.
export function renderChart(overview) {
  const { periods = [], period_s: periodS = DAY_S } = overview ?? {};
  const minColumnWidthPx = Math.max(MIN_COLUMN_WIDTH_PX, MIN_COLUMN_WIDTH_REM * getRemPx());
  const maxColumnCount = Math.floor(getElement("chart").clientWidth / minColumnWidthPx);
  const groupSize = Math.max(1, Math.ceil(periods.length / Math.max(1, maxColumnCount)));
  const columnS = groupSize * periodS;
  const [unit, unitS] = PERIOD_UNITS.find(([, durationS]) => columnS % durationS === 0);
  const columnText = columnS === unitS ? unit : formatCount(columnS / unitS, unit);
  setText("period", `for each ${columnText}, with the number of people below`);
  renderIfChanged("chart", [mergePeriods(periods, groupSize), periodS], createChartColumns);
}

function mergePeriods(periods, groupSize) {
  const groups = Object.values(Object.groupBy(periods, (_, index) => Math.floor(index / groupSize)));
  return groups.map((group) => ({
    start: group[0].start,
    people: group.reduce((sum, { people }) => sum + people, 0),
    alarms: group.reduce((sum, { alarms }) => sum + alarms, 0),
  }));
}

function createChartColumns([periods, periodS]) {
  const alarmRates = periods.map(({ people, alarms }) => (people ? alarms / people : 0));
  const axisMax = Math.max(MIN_AXIS_ALARM_RATE, ...alarmRates);
  return periods.map(({ start, people, alarms }, index) => {
    const bar = createElement("i", {}, createElement("b", {}, people ? formatPercent(alarms, people) : ""));
    bar.style.height = `${(100 * alarmRates[index]) / axisMax}%`;
    return createElement(
      "div",
      { title: `From ${formatDateTime(start)}: ${alarms} of ${people} people alarmed` },
      createElement("div", {}, bar),
      createElement("small", {}, people || ""),
      createElement("time", {}, periodS < DAY_S ? formatTime(start) : formatDate(start)),
    );
  });
}
