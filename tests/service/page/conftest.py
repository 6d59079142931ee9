"""Fixtures for the tests of the operator's page, which run in one real browser against a service with a fake model."""

import contextlib
import os
import re
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.conftest import CLEAR_SCAN, make_alarm_scan

PORTRAIT_TABLET = {"width": 768, "height": 1024}
LANDSCAPE_TABLET = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 844}
VIEWPORTS = (PORTRAIT_TABLET, LANDSCAPE_TABLET, PHONE)
TIME_ZONE = "Asia/Kathmandu"  # UTC+5:45 all year
OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LEFT_THIGH_SCAN = make_alarm_scan(232, 610)  # in the front view
SCREEN_URL = re.compile(r"/screen(\?|$)")
OUTCOME_URL = re.compile(r"/outcome(\?|$)")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    """Not of session scope, because Playwright keeps an event loop running, which `asyncio.run` does not allow."""
    if not (chromium := os.environ.get("THZ_CHROMIUM") or shutil.which("chromium")):
        abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort_test("no browser: install chromium, or set THZ_CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture
def create_page(browser, start_service):
    """A function that returns a page with its own storage, like a separate tablet.

    The test fails on a script error, a CSP violation or a request to a non-loopback address. This fixture depends on
    `start_service` so that the pages close before the services stop.
    """
    errors = []

    def check_console_message(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    def check_request(request):
        if "http://127.0.0.1:" not in request.url:
            errors.append(request.url)

    with contextlib.ExitStack() as contexts:

        def create_page():
            context = browser.new_context(
                viewport=PORTRAIT_TABLET, has_touch=True, locale="en-GB", timezone_id=TIME_ZONE
            )
            page = contexts.enter_context(context).new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", check_console_message)
            page.on("request", check_request)
            return page

        yield create_page
    assert errors == []


@pytest.fixture
def page(create_page):
    return create_page()


class FrozenClock:
    """Fixes the page's `Date.now()`, by which its input delays expire. Timers, and so polling, keep running."""

    def __init__(self, page):
        self._page = page
        self._time_s = time.time()
        self.advance(0)

    def advance(self, duration_s):
        self._time_s += duration_s
        self._page.clock.set_fixed_time(self._time_s)


def post_alarm(client, screening_id=None):
    return client.post_screening(screening_id, front=LEFT_THIGH_SCAN, back=CLEAR_SCAN)


def post_clear(client, screening_id=None):
    return client.post_screening(screening_id, front=CLEAR_SCAN, back=CLEAR_SCAN)


def get_outcome(client, screening_id):
    return client.get(f"/screenings/{screening_id}").json()["outcome"]


def expect_banner(page, status, number=None):
    """Waits until the banner shows `status`, and "No. `number`" if given."""
    expect(page.locator("#banner")).to_have_text(re.compile(rf"^\s*{status}\s*{f'No. {number}' if number else ''}"))


def tap_button(page, name):
    page.get_by_role("button", name=name).tap()


def tap_case(page, label):
    page.locator("#case-strip").get_by_text(label, exact=True).tap()


def get_centre_xy(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def list_layout_errors(page, selector, *, must_fit_height=True):
    """Returns the elements matching `selector` that are clipped, overflow, or have a font below 12 px.

    With `must_fit_height=False`, an element may be below the viewport, where scrolling reaches it.
    """
    script = """(elements, mustFitHeight) => elements.filter((element) => {
        const box = element.getBoundingClientRect();
        const bounds = [{left: 0, top: 0, right: innerWidth, bottom: innerHeight}];
        for (let parent = element.parentElement; parent; parent = parent.parentElement) {
            if (getComputedStyle(parent).overflowY !== "visible") bounds.push(parent.getBoundingClientRect());
        }
        const isClipped = bounds.some(({left, top, right, bottom}) =>
            box.left < left - 1 || box.right > right + 1
            || (mustFitHeight && (box.top < top - 1 || box.bottom > bottom + 1)));
        const overflows = element instanceof HTMLElement && element.scrollWidth > element.clientWidth + 1;
        const hasText = [...element.childNodes].some((node) => node instanceof Text && node.data.trim());
        return isClipped || overflows || (hasText && parseFloat(getComputedStyle(element).fontSize) < 12);
    }).map((element) => element.outerHTML)"""
    elements = page.locator(selector).filter(visible=True)
    assert elements.count(), f"no visible element matches {selector=}"
    return elements.evaluate_all(script, must_fit_height)


def iter_viewports(page):
    """Resizes `page` to each of `VIEWPORTS`, and yields it once the page has rendered at that size."""
    for viewport in VIEWPORTS:
        page.set_viewport_size(viewport)
        page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        yield viewport
