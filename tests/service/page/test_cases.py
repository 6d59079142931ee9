"""Open cases: reaching them, calling one up, and closing many at once."""

from playwright.sync_api import expect

from tests.service.conftest import CLEAR_SCAN, seed_log
from tests.service.page.conftest import (
    FrozenClock,
    expect_banner,
    get_centre_xy,
    get_outcome,
    iter_viewports,
    list_layout_errors,
    post_alarm,
    post_clear,
    tap_button,
    tap_case,
)

DAY_S = 86400


def format_labels(numbers):
    return [f"No. {number}" for number in numbers]


def test_every_open_case_is_counted_and_reachable_oldest_first(page, start_service, tmp_path):
    seed_log(tmp_path / "log.sqlite", [(2 * DAY_S - index, "ALARM") for index in range(54)])
    client = start_service()
    page.goto(client.service.url)
    expect(page.locator("#open-count")).to_have_text("54")
    post_alarm(client)
    expect_banner(page, "ALARM", 55)
    expect(page.locator("#open-count")).to_have_text("55")
    for _ in iter_viewports(page):
        listed_count = page.locator("#case-strip button").count()
        assert listed_count >= 3
        expect(page.locator("#case-strip b")).to_have_text(format_labels(range(1, listed_count + 1)))
        expect(page.locator("#case-strip a")).to_have_text(f"+{55 - listed_count} more")
        assert list_layout_errors(page, "#open-count, #case-strip > *") == []

    page.locator("#case-strip a").tap()
    expect(page.locator("#cases-list .label")).to_have_text(format_labels(range(1, 51)))
    tap_button(page, "Newer")
    expect(page.locator("#cases-list .label")).to_have_text(format_labels(range(51, 56)))
    expect(page.locator("#cases-page")).to_have_text("51–55 of 55")
    assert list_layout_errors(page, "#open-count, #live-bar") == []
    tap_button(page, "No. 54")
    expect_banner(page, "EARLIER", 54)
    expect(page.locator("#age")).to_have_text("1 d ago")


def test_open_cases_remain_while_offline_and_after_a_restart(page, start_service):
    client = start_service()
    post_alarm(client)
    post_alarm(client)
    page.goto(client.service.url)
    expect(page.locator("#case-strip b")).to_have_text(["No. 1", "No. 2"])
    client.service.stop()
    expect_banner(page, "OFFLINE")
    tap_case(page, "No. 1")
    expect(page.locator("#details b")).to_have_text("Left thigh")
    expect(page.locator("#live-status")).to_have_text("OFFLINE")

    start_service(port=client.base_url.port)
    expect(page.locator("#live-status")).to_have_text("STANDBY")
    expect_banner(page, "EARLIER", 1)
    expect(page.locator("#open-count")).to_have_text("2")


def test_rescan_is_a_case_and_scanned_again_never_closes_an_alarm(page, start_service):
    client = start_service()
    client.post_screening("incomplete", front=CLEAR_SCAN)
    client.post_rejected()
    client.post_rejected()
    post_alarm(client, "alarm")
    post_clear(client)
    page.goto(client.service.url)
    expect(page.locator("#case-strip b")).to_have_text(["No. 1", "No. R1", "No. 2"])

    tap_case(page, "No. 2")
    expect(page.get_by_role("button", name="Found nothing")).to_be_enabled()
    expect(page.get_by_role("button", name="Scanned again")).to_be_hidden()
    page.keyboard.press("r")
    tap_case(page, "No. 1")
    tap_button(page, "Scanned again")
    expect(page.locator("#outcome-prompt")).to_have_text("Recorded for No. 1: scanned again")
    tap_case(page, "No. R1")
    expect(page.locator("#details span")).to_have_text("The scanner sent a faulty request (2 attempts)")
    tap_button(page, "Found nothing")
    expect(page.locator("#open-count")).to_have_text("1")
    assert client.list_open_labels() == ["No. 2"]
    assert get_outcome(client, "incomplete")["resolution"] == "rescanned"


def test_selected_person_stays_and_the_live_verdict_is_in_sight(page, start_service):
    client = start_service(clear_s=600)
    post_alarm(client, "selected")
    page.goto(client.service.url)
    expect_banner(page, "ALARM", 1)
    tap_case(page, "No. 1")
    post_clear(client)
    expect(page.locator("#live-status, #live-number")).to_have_text(["CLEAR", "No. 2"])
    post_alarm(client, "live")
    expect(page.locator("#live-status, #live-number")).to_have_text(["ALARM", "No. 3"])
    expect(page.locator("#live-bar")).to_be_in_viewport(ratio=1)
    expect_banner(page, "EARLIER", 1)
    expect(page.get_by_role("button", name="Found nothing")).to_contain_text("No. 1")
    expect(page.get_by_role("button", name="Found nothing")).to_be_enabled()

    page.keyboard.press("n")
    expect(page.locator("#outcome-prompt")).to_have_text("Recorded for No. 1: found nothing")
    assert client.list_open_labels() == ["No. 3"]
    tap_button(page, "Withdraw No. 1")
    expect(page.locator("#open-count")).to_have_text("2")
    expect(page.locator("#outcome-prompt")).to_have_text("Did the search of No. 1 find anything?")
    assert get_outcome(client, "selected") is None
    page.keyboard.press("Escape")
    expect_banner(page, "ALARM", 3)
    expect(page.locator("#live-bar")).to_be_hidden()


def test_double_tap_opens_one_case_and_presses_nothing_else(page, start_service):
    client = start_service()
    for screening_id in "abcd":
        post_alarm(client, screening_id)
    clock = FrozenClock(page)
    page.goto(client.service.url)
    case_labels = page.locator("#case-strip b")
    expect(case_labels).to_have_text(format_labels([1, 2, 3, 4]))
    tap_xy = get_centre_xy(case_labels.nth(1))
    page.touchscreen.tap(*tap_xy)
    with page.expect_response("**/cases?*"):
        client.post_outcome("a", found=False)  # on another tablet, between the two taps
    expect(page.locator("#open-count")).to_have_text("3")
    with page.expect_response("**/screen?*"):
        pass
    page.touchscreen.tap(*tap_xy)
    expect_banner(page, "EARLIER", 2)
    clock.advance(2)
    expect(case_labels).to_have_text(format_labels([2, 3, 4]))

    # A closed case keeps its slot until the operator leaves it.
    tap_button(page, "Found nothing")
    expect(page.locator("#case-strip button").first).to_have_class("closed")
    expect(case_labels).to_have_text(format_labels([2, 3, 4]))
    button_xy = get_centre_xy(page.get_by_role("button", name="Found something"))

    # The second tap on a row of a list lands on the lane tab.
    page.get_by_role("link", name="Open cases").tap()
    tap_button(page, "No. 3")
    expect_banner(page, "EARLIER", 3)
    page.touchscreen.tap(*button_xy)
    expect(page.locator("#outcome-prompt")).to_have_text("Did the search of No. 3 find anything?")
    assert client.list_open_labels() == ["No. 3", "No. 4"]


def test_bulk_close_covers_only_the_cases_that_the_supervisor_saw(page, start_service):
    client = start_service()
    for screening_id in "abc":
        post_alarm(client, screening_id)
    client.post_screening("d", front=CLEAR_SCAN)
    page.goto(f"{client.service.url}/#cases")
    page.get_by_label("Select No. 2").tap()
    tap_button(page, "Close selected")
    expect(page.locator("#bulk-prompt")).to_have_text("Close 1 case, with 1 alarm, without a search?")
    page.get_by_label("Reason").fill("Lee: a test scan")
    tap_button(page, "Close in bulk")
    expect(page.locator("#bulk-result")).to_have_text("1 case closed in bulk.")
    expect(page.locator("#open-count")).to_have_text("3")

    tap_button(page, "Close all")
    post_alarm(client, "newer")
    expect(page.locator("#open-count")).to_have_text("4")
    expect(page.locator("#bulk-prompt")).to_have_text("Close 3 cases, with 2 alarms, without a search?")
    page.get_by_label("Reason").fill("Lee: end of shift")
    page.route("**/cases/close", lambda route: route.abort(), times=1)
    tap_button(page, "Close in bulk")
    expect(page.locator("#bulk-result")).to_contain_text("The service did not confirm it.")
    tap_button(page, "Close in bulk")
    expect(page.locator("#cases-list .label")).to_have_text(["No. 5"])
    outcomes = [get_outcome(client, screening_id) for screening_id in "abcd"]
    assert {outcome["resolution"] for outcome in outcomes} == {"bulk_closed"}
    assert [outcome["note"] for outcome in outcomes[:2]] == ["Lee: end of shift", "Lee: a test scan"]
