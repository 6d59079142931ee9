// DOM construction for all tabs. Text from the service is only inserted as text nodes, never parsed as HTML.

import { isWithin } from "./time.js";

const TOUCH_LOCK_MS = 1500;

export const getElement = (id) => document.getElementById(id);
export const getRemPx = () => parseFloat(getComputedStyle(document.documentElement).fontSize);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) element.textContent = text;
}

// Assigns only the `properties` that differ, since an assignment invalidates the styles even if the value is the same.
export function setProperties(element, properties) {
  for (const [name, value] of Object.entries(properties)) if (element[name] !== value) element[name] = value;
}

export const setVisible = (id, isVisible) => setProperties(getElement(id), { hidden: !isVisible });

const renderedJsonById = new Map();
let lastTouch = { listId: null, timeMs: 0 };

addEventListener("pointerdown", ({ target }) => {
  lastTouch = { listId: target.closest?.("[data-touch-lock]")?.id, timeMs: Date.now() };
});

// Replaces an element's children with `createChildren(data)` if `data` has changed, and returns whether it did.
// An element with `data-touch-lock` is not updated just after a touch, so that a double tap hits one item twice.
export function renderIfChanged(id, data, createChildren) {
  const json = JSON.stringify(data);
  const isLocked = lastTouch.listId === id && isWithin(lastTouch.timeMs, TOUCH_LOCK_MS);
  if (isLocked || renderedJsonById.get(id) === json) return false;
  getElement(id).replaceChildren(...createChildren(data));
  renderedJsonById.set(id, json);
  return true;
}
