"""Recording an outcome: in a queue, from two tablets, and over a network that fails."""

from playwright.sync_api import expect

from tests.service.page.conftest import (
    OUTCOME_URL,
    SCREEN_URL,
    FrozenClock,
    expect_banner,
    get_outcome,
    post_alarm,
    post_clear,
    tap_button,
    tap_case,
)


def freeze_screen(page, client, screening_id):
    """Answers the page's polls with the current state from now on, so that it does not learn of later writes."""
    screen = client.get("/screen", params={"selected": screening_id}).json()
    page.route(SCREEN_URL, lambda route: route.fulfill(json=screen))
    with page.expect_response(SCREEN_URL):
        pass


def drop_response(route):
    """Lets the service store the write, but makes the page's request fail."""
    assert route.fetch().ok
    route.abort()


def test_key_just_after_a_new_verdict_is_ignored(page, start_service):
    client = start_service()
    clock = FrozenClock(page)
    page.goto(client.service.url)
    post_alarm(client, "a")
    expect_banner(page, "ALARM", 1)
    clock.advance(1)
    expect(page.get_by_role("button", name="Found nothing")).to_be_enabled()
    post_alarm(client, "b")
    expect_banner(page, "ALARM", 2)
    page.keyboard.press("n")
    expect(page.locator("#outcome-prompt")).to_have_text("Did the search of No. 2 find anything?")

    clock.advance(1)
    tap_button(page, "Found something")
    expect(page.locator("#outcome-prompt")).to_have_text("Recorded for No. 2: found something")
    expect(page.locator("#lane")).to_have_class("alarm dimmed")
    tap_button(page, "Found something")  # the second tap of a double tap
    page.get_by_role("link", name="History").tap()
    expect(page.locator("#lane")).to_be_hidden()
    page.keyboard.press("n")  # the history tab shows no single entry
    expect(page.locator("#history-list .outcome")).to_have_text(["Found something", "Open"])
    assert client.get("/screenings/b").json()["revision"] == 1


def test_note_holds_the_person_and_does_not_trigger_keys(page, start_service):
    client = start_service()
    post_alarm(client, "a")
    page.goto(client.service.url)
    page.get_by_label("Note").tap()
    post_alarm(client, "b")
    expect_banner(page, "EARLIER", 1)
    page.keyboard.type("a key ring")
    tap_button(page, "Found nothing")
    expect(page.locator("#outcome-prompt")).to_have_text("Recorded for No. 1: found nothing")
    assert get_outcome(client, "a")["note"] == "a key ring"

    page.get_by_label("Note").fill("two key rings")
    with page.expect_response(OUTCOME_URL):
        page.keyboard.press("Enter")
    entry = client.get("/screenings/a").json()
    assert (entry["revision"], entry["outcome"]["found"], entry["outcome"]["note"]) == (2, False, "two key rings")


def test_find_on_a_clear_person_is_a_missed_threat(page, start_service):
    client = start_service(clear_s=600)
    post_clear(client, "a")
    page.goto(client.service.url)
    tap_button(page, "Record a search of No. 1")
    expect_banner(page, "EARLIER", 1)
    tap_button(page, "Found something")
    expect(page.locator("#outcome-prompt")).to_have_text("Recorded for No. 1: found something")
    page.get_by_role("link", name="History").tap()
    expect(page.locator("#totals [value=missed_threats] b")).to_have_text("1")
    expect(page.locator("#history-list .outcome")).to_have_text("Missed threat")


def test_two_tablets_share_an_outcome_and_a_stale_one_cannot_overwrite_it(create_page, start_service):
    client = start_service()
    post_alarm(client, "a")
    post_clear(client)
    first_page, second_page = create_page(), create_page()
    for page in (first_page, second_page):
        page.goto(client.service.url)
        tap_case(page, "No. 1")
    tap_button(first_page, "Found nothing")
    expect(second_page.locator("#outcome-prompt")).to_have_text("Recorded for No. 1: found nothing")

    freeze_screen(second_page, client, "a")
    tap_button(first_page, "Found something")
    expect(first_page.locator("#outcome-prompt")).to_have_text("Recorded for No. 1: found something")
    with second_page.expect_response(OUTCOME_URL) as response:
        tap_button(second_page, "Withdraw")
    assert response.value.status == 409
    expected_message = "Not stored: No. 1, outcome withdrawn. Another screen was first: found something."
    expect(second_page.locator("#unsaved span")).to_have_text(expected_message)
    assert get_outcome(client, "a")["found"] is True
    tap_button(second_page, "OK")
    expect(second_page.locator("#unsaved")).to_be_hidden()


def test_unsaved_outcome_is_reported_until_it_is_stored(page, start_service):
    client = start_service()
    post_alarm(client, "a")
    page.goto(client.service.url)
    tap_case(page, "No. 1")
    page.route(OUTCOME_URL, lambda route: route.abort())
    tap_button(page, "Found something")
    expected_message = "Not stored yet: No. 1, found something. Trying again."
    expect(page.locator("#unsaved")).to_have_text(expected_message)

    post_alarm(client, "b")
    page.reload()
    expect_banner(page, "ALARM", 2)
    expect(page.locator("#unsaved")).to_have_text(expected_message)
    expect(page.locator("#open-count")).to_have_text("2")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#unsaved")).to_be_hidden()
    assert client.list_open_labels() == ["No. 2"]


def test_outcome_whose_response_is_lost_is_stored_once_and_can_be_corrected(page, start_service):
    client = start_service()
    post_alarm(client, "a")
    post_alarm(client, "b")
    page.goto(client.service.url)
    tap_case(page, "No. 1")
    page.route(OUTCOME_URL, drop_response, times=1)
    tap_button(page, "Found something")
    expect(page.locator("#outcome-prompt")).to_have_text("Recorded for No. 1: found something")
    expect(page.locator("#unsaved")).to_be_hidden()
    assert client.get("/screenings/a").json()["revision"] == 1

    # The correction conflicts with the operator's own first outcome, of which the page does not know that it is stored.
    tap_case(page, "No. 2")
    freeze_screen(page, client, "b")
    page.route(OUTCOME_URL, lambda route: route.abort())
    page.route(OUTCOME_URL, drop_response, times=1)
    tap_button(page, "Found nothing")
    expect(page.locator("#unsaved")).to_contain_text("No. 2, found nothing")
    tap_button(page, "Found something")
    expect(page.locator("#unsaved")).to_contain_text("No. 2, found something")
    assert get_outcome(client, "b")["found"] is False
    page.unroute(OUTCOME_URL)
    expect(page.locator("#unsaved")).to_be_hidden()
    assert get_outcome(client, "b")["found"] is True
