"""The history tab: ranges, totals, pagination and the download."""

import codecs
import csv
import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from playwright.sync_api import expect

from tests.service.conftest import BLURRED_SCAN, CLEAR_SCAN, seed_log
from tests.service.page.conftest import (
    TIME_ZONE,
    FrozenClock,
    expect_banner,
    iter_viewports,
    list_layout_errors,
    post_alarm,
    post_clear,
    tap_button,
)

HOUR_S = 3600
DAY_S = 86400


def get_local_time(client, screening_id):
    return datetime.fromisoformat(client.get(f"/screenings/{screening_id}").json()["time"]).astimezone(
        ZoneInfo(TIME_ZONE)
    )


def download_csv(page):
    with page.expect_download() as download:
        tap_button(page, "Download")
    return download.value.path().read_bytes()


def test_ranges_are_exact_and_the_download_matches_them(page, start_service, tmp_path):
    seed_log(tmp_path / "log.sqlite", [(age_s, "ALARM") for age_s in (40 * DAY_S, 5 * DAY_S, HOUR_S + 1, 59 * 60)])
    client = start_service()
    client.post_outcome("seed2", found=False, note="Gürtel")
    page.goto(f"{client.service.url}/#history")
    labels = page.locator("#history-list .label")
    tap_button(page, "Last hour")
    expect(labels).to_have_text(["No. 4"])
    tap_button(page, "30 days")
    expect(labels).to_have_text(["No. 4", "No. 3", "No. 2"])

    local_time = get_local_time(client, "seed2")
    tap_button(page, "Other")
    page.get_by_label("From", exact=True).fill(f"{local_time:%Y-%m-%dT%H:%M}")
    page.get_by_label("Until").fill(f"{local_time:%Y-%m-%dT%H:%M}")
    expect(page.locator("#range-error")).to_be_visible()
    expect(page.get_by_role("button", name="Download")).to_be_disabled()
    page.get_by_label("Until").fill(f"{local_time + timedelta(minutes=1):%Y-%m-%dT%H:%M}")
    expect(labels).to_have_text(["No. 2"])
    expect(page.locator("#history-list time")).to_have_text(re.compile(rf"^{local_time.day} .*{local_time:%H:%M:%S}$"))
    content = download_csv(page)
    assert content.startswith(codecs.BOM_UTF8)
    (row,) = csv.DictReader(content.decode("utf-8-sig").splitlines())
    assert (row["id"], row["note"]) == ("seed2", "Gürtel")
    assert f"{local_time:%H:%M:%S}" in row["time"]

    page.get_by_label("From", exact=True).clear()
    expect(labels).to_have_text(["No. 2", "No. 1"])


def test_pages_do_not_shift_when_people_arrive(page, start_service, tmp_path):
    seed_log(tmp_path / "log.sqlite", [(HOUR_S - index, "clear") for index in range(53)])
    client = start_service()
    clock = FrozenClock(page)
    page.goto(f"{client.service.url}/#history")
    expect(page.locator("#history-page")).to_have_text("1–50 of 53")
    tap_button(page, "Older")
    labels = page.locator("#history-list .label")
    expect(labels).to_have_text(["No. 3", "No. 2", "No. 1"])
    post_clear(client)
    client.post_outcome("seed1", found=False)
    clock.advance(5)
    expect(page.locator("#history-list .outcome").last).to_have_text("Found nothing")
    expect(labels).to_have_text(["No. 3", "No. 2", "No. 1"])

    tap_button(page, "No. 2")
    expect_banner(page, "EARLIER", 2)
    clock.advance(5)
    page.get_by_role("link", name="History").tap()
    expect(page.locator("#history-page")).to_have_text("51–53 of 53")
    tap_button(page, "Newer")
    expect(page.locator("#history-page")).to_have_text("1–50 of 54")


def test_totals_count_every_search_and_rows_are_readable_in_every_viewport(page, start_service):
    client = start_service()
    for screening_id in ("false_alarm", "find", "open"):
        post_alarm(client, screening_id)
    for screening_id in ("random_search", "missed_threat"):
        post_clear(client, screening_id)
    client.post_screening("rescanned", front=BLURRED_SCAN, back=CLEAR_SCAN)
    client.post_rejected()
    client.post_outcome("false_alarm", found=False, note="<b>belt</b>\n\x1b\u202e" + "x" * 200)
    client.post_outcome("find", found=True)
    client.post_outcome("random_search", found=False)
    client.post_outcome("missed_threat", found=True)
    client.post_outcome("rescanned", resolution="rescanned")
    page.goto(f"{client.service.url}/#history")
    expected_counts = {
        "people": 6,
        "alarms": 3,
        "not checked": 1,
        "rejected requests": 1,
        "still open": 2,
        "found something": 2,
        "found nothing": 2,
        "missed threats": 1,
        "scanned again": 1,
        "closed in bulk": 0,
    }
    expect(page.locator("#totals span")).to_have_text(list(expected_counts))
    expect(page.locator("#totals b")).to_have_text([str(count) for count in expected_counts.values()])
    expect(page.locator("#history-list li")).to_have_count(7)
    oldest_row = page.locator("#history-list li").last
    expect(oldest_row.locator(".summary")).to_have_text("Left thigh: ceramic knife (CK)")
    expect(oldest_row.locator(".outcome-note")).to_have_text(r"<b>belt</b>\n\u001b\u202e" + "x" * 200)
    model = client.get("/health").json()["model"]
    expected_model_text = f"fake {model['checksum']}, threshold {model['threshold']:.4g}"
    expect(oldest_row.locator(".model")).to_have_text(expected_model_text)

    for _ in iter_viewports(page):
        selector = "#totals button, #chart > div, #chart :is(time, small, b), #history-list button > *"
        assert list_layout_errors(page, selector, must_fit_height=False) == []
        assert sum(int(count or 0) for count in page.locator("#chart small").all_text_contents()) == 6
    page.locator("#totals [value=nothing_found]").tap()
    expect(page.locator("#history-list .label")).to_have_text(["No. 4", "No. 1"])


def test_failed_download_stays_reported_until_one_succeeds(page, start_service):
    client = start_service()
    clock = FrozenClock(page)
    page.goto(f"{client.service.url}/#history")
    page.route("**/screenings.csv?*", lambda route: route.abort(), times=1)
    tap_button(page, "Download")
    expect(page.locator("#download-error")).to_be_visible()
    post_alarm(client)
    clock.advance(5)
    expect(page.locator("#history-list .label")).to_have_text(["No. 1"])
    expect(page.locator("#download-error")).to_be_visible()
    assert b"ALARM" in download_csv(page)
    expect(page.locator("#download-error")).to_be_hidden()


def test_history_uses_the_utc_offset_if_the_service_lacks_the_time_zone(page, start_service):
    client = start_service()
    post_alarm(client, "a")
    page.route(re.compile(r"[?&]timezone="), lambda route: route.fulfill(status=422, json={"detail": "unknown zone"}))
    page.goto(f"{client.service.url}/#history")
    assert f"{get_local_time(client, 'a'):%H:%M:%S}".encode() in download_csv(page)
