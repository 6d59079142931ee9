// The entry point: starts polling, and renders the header, the sign-in form and the active tab from the store.

import { renderCaseStrip } from "./case_strip.js";
import { renderCases } from "./cases.js";
import { createElement, getElement, renderIfChanged, setProperties, setText, setVisible } from "./dom.js";
import { renderHistory } from "./history.js";
import { renderLane } from "./lane.js";
import { getActiveTab, shouldIgnoreTaps, TABS } from "./navigation.js";
import { reconcileWrite, renderOutbox } from "./outbox.js";
import { pollScreen, selectEntry, store, subscribe } from "./store.js";
import { consumeFragmentToken, getToken, storeToken } from "./token.js";

const RENDER_INTERVAL_MS = 250; // delays and timeouts must also expire while a poll hangs

function renderHeader() {
  const { screen } = store;
  for (const tab of TABS) {
    const isActive = tab === getActiveTab();
    setVisible(tab, isActive);
    setProperties(getElement(`${tab}-link`), { ariaCurrent: isActive ? "page" : null });
  }
  const countStatus = screen?.open_alarm_count ? "alarm" : screen?.open_count ? "rescan" : "standby";
  setProperties(getElement("open-count"), { className: `pill ${countStatus}` });
  setText("open-count", String(screen?.open_count ?? "?"));
  setText("model", screen?.model ? `Model ${screen.model}` : "");
  renderIfChanged("warnings", screen?.warnings ?? [], (texts) => texts.map((text) => createElement("li", {}, text)));
}

function renderSignIn() {
  const isUnauthorized = store.errorStatus === 401;
  setVisible("header", !store.needsSignIn);
  setVisible("sign-in", store.needsSignIn);
  setVisible("invalid-token", isUnauthorized && getToken());
  setVisible("sign-in-offline", !isUnauthorized);
}

function renderPage() {
  for (const entry of [store.screen?.screening, store.selectedEntry]) if (entry) reconcileWrite(entry);
  document.body.classList.toggle("ignores-taps", shouldIgnoreTaps());
  renderSignIn();
  renderHeader();
  renderOutbox();
  renderCaseStrip();
  renderLane();
  renderCases();
  renderHistory();
}

function handleFragmentChange() {
  consumeFragmentToken();
  renderPage();
}

getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  storeToken(getElement("token").value.trim());
  getElement("token").value = "";
};
getElement("lane-link").onclick = () => selectEntry(null);
addEventListener("hashchange", handleFragmentChange);
addEventListener("resize", renderPage);
subscribe(renderPage);
setInterval(renderPage, RENDER_INTERVAL_MS);
handleFragmentChange();
pollScreen();
