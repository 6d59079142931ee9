"""What the lane tab shows for the latest request."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from tests.service.conftest import (
    BLUR_OPERATOR_CAUSE,
    BLURRED_SCAN,
    TOKEN,
    UNREADABLE_SCAN,
    FakeModel,
    create_client,
    make_alarm_scan,
)
from tests.service.page.conftest import (
    PHONE,
    SCREEN_URL,
    expect_banner,
    get_centre_xy,
    iter_viewports,
    list_layout_errors,
    post_alarm,
    post_clear,
    tap_case,
)

LANE_SELECTOR = """#status, #screening-info, #open-count, #live-bar, #instruction, figure, .marker, .marker-number,
    #details :is(li, i, b, span), #outcome-form button"""


def test_alarm_shows_body_regions_in_every_viewport(page, start_service):
    client = start_service(lambda: FakeModel(calibration={}))  # its warning takes up vertical space
    client.post_screening(front=make_alarm_scan(232, 610, 150, 350), back=make_alarm_scan(63, 157))
    page.goto(client.service.url)
    expect_banner(page, "ALARM", 1)
    expect(page.locator("#details b")).to_have_text(["Left thigh", "Chest, right side", "Left forearm"])
    for _ in iter_viewports(page):
        assert list_layout_errors(page, LANE_SELECTOR) == []
        for view_selector in ("[data-view=front]", "[data-view=back]"):
            marker_x, _ = get_centre_xy(page.locator(f"{view_selector} .marker").first)
            left_x, _ = get_centre_xy(page.locator(f"{view_selector} [data-side=left]"))
            right_x, _ = get_centre_xy(page.locator(f"{view_selector} [data-side=right]"))
            assert abs(marker_x - left_x) < abs(marker_x - right_x)
    assert page.locator("img, image, canvas").count() == 0
    page.set_viewport_size({"width": 1024, "height": 768})
    assert page.locator("#status").bounding_box()["height"] > 110  # a cap height of 15 mm on a 10-inch tablet


def test_four_views_and_twelve_marks_fit_in_every_viewport(page, start_service):
    client = start_service(views="front,back,left,right")
    adjacent_marks_scan = make_alarm_scan(126, 350, 167, 355, 208, 350, 232, 610)
    client.post_screening(
        front=adjacent_marks_scan, back=adjacent_marks_scan, left=adjacent_marks_scan, right=BLURRED_SCAN
    )
    page.goto(client.service.url)
    tap_case(page, "No. 1")
    post_alarm(client)  # the live bar takes up vertical space
    expect_banner(page, "EARLIER", 1)
    expect(page.locator("#instruction")).to_have_text("Alarm. Search 12 places, then all over")
    expect(page.locator("figure")).to_have_count(4)
    expect(page.locator("#details li")).to_have_count(13)
    for _ in iter_viewports(page):
        assert list_layout_errors(page, LANE_SELECTOR) == []
    positions = page.locator("[data-view=front] .marker-number").evaluate_all(
        "labels => labels.map((label) => ['x', 'y'].map((name) => Number(label.getAttribute(name))))"
    )
    assert len(positions) == 4
    font_size_px = 42
    for (first_x, first_y), (second_x, second_y) in itertools.combinations(positions, 2):
        assert max(abs(first_x - second_x), abs(first_y - second_y)) > font_size_px


def test_causes_are_shown_in_plain_words(page, start_service):
    client = start_service(views="front,back,left", max_mb=0.01)
    client.post_screening(front=BLURRED_SCAN, back=UNREADABLE_SCAN)
    page.set_viewport_size(PHONE)
    page.goto(client.service.url)
    expect_banner(page, "RESCAN", 1)
    expected_causes = [BLUR_OPERATOR_CAUSE, "The scan could not be read", "No scan arrived"]
    expect(page.locator("#details span")).to_have_text(expected_causes)
    assert list_layout_errors(page, "#status, #screening-info, #details :is(li, b, span), #outcome-form button") == []

    client.post_screening(front=bytes(20_000))
    expect_banner(page, "RESCAN", "R1")
    expect(page.locator("#details span")).to_have_text(["The scans are too large"])


def test_clear_ends_at_the_next_request_and_is_not_restored_by_a_late_verdict(page, start_service, model):
    client = start_service(clear_s=600)
    page.goto(client.service.url)
    expect_banner(page, "STANDBY")
    post_clear(client, "first")
    expect_banner(page, "CLEAR", 1)

    model.unblocked.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(post_clear, client)
        expect_banner(page, "WAIT")
        client.post_rejected()  # the third request is rejected before the second one is clear
        model.unblocked.set()
    expect(page.locator("#details")).to_contain_text("No. 2 arrived late.")
    expect_banner(page, "RESCAN", "R1")

    post_alarm(client)
    expect_banner(page, "ALARM", 3)
    post_clear(client, "first")  # a retry
    page.reload()
    expect_banner(page, "ALARM", 3)


def test_clear_ends_at_an_unauthorized_request_and_an_alarm_stays(page, start_service):
    client = start_service(clear_s=600, token=TOKEN)
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    page.goto(f"{client.service.url}/#token={TOKEN}")
    with create_client(client.service.url) as unauthorized_client:
        post_clear(client)
        expect_banner(page, "CLEAR", 1)
        assert post_clear(unauthorized_client).status_code == 401
        expect_banner(page, "RESCAN")
        expect(page.locator("#details")).to_have_text(f"{client.get_screen()['message']}.")
        expect(page.locator("#outcome-form")).to_be_hidden()
        expect(page.locator("#open-count")).to_have_text("0")

        post_alarm(client)
        assert post_clear(unauthorized_client).status_code == 401
    expect(page.locator("#details")).to_contain_text("A later scan was not checked.")
    expect_banner(page, "ALARM", 2)


def test_clear_does_not_return_after_the_service_hangs(page, start_service):
    client = start_service(clear_s=600)
    post_clear(client)
    page.clock.install()
    page.goto(client.service.url)
    expect_banner(page, "CLEAR", 1)
    with page.expect_request(SCREEN_URL):
        page.route(SCREEN_URL, lambda route: None)  # never answered
    page.clock.fast_forward(3000)
    expect_banner(page, "OFFLINE")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#details")).to_contain_text("The last person was No. 1")
    page.reload()
    expect_banner(page, "STANDBY")
    assert client.get_screen()["status"] == "clear"

    post_clear(client)
    expect_banner(page, "CLEAR", 2)
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # as when a tablet wakes up
    expect(page.locator("#details")).to_contain_text("The last person was No. 2")


def test_clear_from_while_the_page_was_offline_is_not_shown(page, start_service):
    client = start_service(clear_s=600)
    page.route(SCREEN_URL, lambda route: route.abort())
    page.goto(client.service.url)
    expect_banner(page, "OFFLINE")
    post_clear(client)
    screen = client.get_screen() | {"age_s": 3}
    page.route(SCREEN_URL, lambda route: route.fulfill(json=screen))
    expect(page.locator("#details")).to_have_text("The last person was No. 1, 3 s ago.")
    expect_banner(page, "STANDBY")


def test_clear_ends_after_clear_s(page, start_service):
    client = start_service(clear_s=0.2)
    post_clear(client)
    page.goto(client.service.url)
    expect(page.locator("#details")).to_contain_text("The last person was No. 1")
    expect_banner(page, "STANDBY")
