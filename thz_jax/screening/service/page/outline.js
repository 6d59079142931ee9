// Draws each view as a generic body outline, with a numbered marker for each alarm.

import { createElement, createSvgElement, getElement, renderIfChanged, setProperties } from "./dom.js";
import { listAlarms, listViewErrors } from "./entries.js";

const BODY_WIDTH_PX = 335;
const BODY_HEIGHT_PX = 880;
const MIN_MARKER_SIZE_PX = 52;
const LABEL_SPACING_PX = 50;
// The person's own side at the left and right edge of each view.
const SIDES_BY_VIEW = { front: ["right", "left"], back: ["left", "right"] };

export function renderOutlines(expectedViews = Object.keys(SIDES_BY_VIEW), entry = null) {
  setProperties(getElement("outlines"), { className: entry ? "" : "empty" });
  renderIfChanged("outlines", [expectedViews, entry], createOutlineFigures);
}

function createOutlineFigures([expectedViews, entry]) {
  const alarms = entry ? listAlarms(entry) : [];
  const invalidViews = new Set(entry ? listViewErrors(entry).map(([view]) => view) : []);
  const views = new Set([...expectedViews, ...Object.keys(entry?.views ?? {})]);
  return [...views].map((view) => {
    const isInvalid = invalidViews.has(view) || Boolean(entry?.rejection);
    const caption = createElement("figcaption", {}, view, isInvalid ? createElement("b", {}, "not checked") : "");
    const outline = createOutlineSvg(view, alarms);
    const figure = createElement("figure", { className: isInvalid ? "invalid" : "" }, caption, outline);
    figure.dataset.view = view;
    return figure;
  });
}

// `alarms` contains those of all views, so that the markers have the same numbers as the list of details.
function createOutlineSvg(view, alarms) {
  const sides = Object.hasOwn(SIDES_BY_VIEW, view) ? SIDES_BY_VIEW[view] : [];
  const sideLabels = sides.map((side, index) =>
    createSvgElement(
      "g",
      { class: "side", "data-side": side, transform: `translate(${index ? BODY_WIDTH_PX - 12 : 12} 450)` },
      createSvgElement("text", { class: "letter" }, side[0].toUpperCase()),
      createSvgElement("text", { y: 36 }, "their"),
      createSvgElement("text", { y: 68 }, side),
    ),
  );
  const features = sides.length ? [createSvgElement("use", { href: `#features-${view}`, class: "features" })] : [];
  const markers = alarms.flatMap((alarm, index) =>
    alarm.view === view ? [buildMarker(alarm.outline_xyxy, index + 1)] : [],
  );
  return createSvgElement(
    "svg",
    {
      viewBox: `-35 0 ${BODY_WIDTH_PX + 70} ${BODY_HEIGHT_PX + 10}`,
      role: "img",
      "aria-label": `${view} of a generic body`,
    },
    createSvgElement("use", { href: "#body" }),
    ...features,
    ...sideLabels,
    ...markers.map(createMarkerRect),
    ...createMarkerLabels(markers), // after all rectangles, so that none covers a number
  );
}

function buildMarker([left, top, right, bottom], number) {
  return {
    number,
    centreX: (left + right) / 2,
    centreY: (top + bottom) / 2,
    width: Math.max(right - left + 12, MIN_MARKER_SIZE_PX),
    height: Math.max(bottom - top + 12, MIN_MARKER_SIZE_PX),
  };
}

function createMarkerRect({ centreX, centreY, width, height }) {
  const attributes = { class: "marker", x: centreX - width / 2, y: centreY - height / 2, width, height, rx: 10 };
  return createSvgElement("rect", attributes);
}

// Each number is at its marker's centre, or as much nearer to the middle of the body as it takes to overlap no other.
function createMarkerLabels(markers) {
  const positions = [];
  const isOccupied = (x, y) =>
    positions.some((other) => Math.max(Math.abs(other.x - x), Math.abs(other.y - y)) < LABEL_SPACING_PX);
  return markers.map(({ number, centreX: x, centreY }) => {
    const stepY = ((centreY < BODY_HEIGHT_PX / 2 ? 1 : -1) * LABEL_SPACING_PX) / 10;
    let y = centreY;
    while (isOccupied(x, y)) y += stepY;
    positions.push({ x, y });
    return createSvgElement("text", { class: "marker-number", x, y: y + 14 }, number);
  });
}
