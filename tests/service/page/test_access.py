"""The token, and the isolation of the page from other origins and from markup."""

from urllib.parse import quote

from playwright.sync_api import expect

from tests.service.conftest import TOKEN, FakeModel
from tests.service.page.conftest import expect_banner, post_alarm, tap_case


def test_page_requires_the_token_and_escapes_markup(page, start_service):
    markup = "<b>bold</b>"
    model = FakeModel(markup, classes=("CK", markup), calibration={})
    client = start_service(lambda: model, token=TOKEN)
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    post_alarm(client)
    page.goto(client.service.url)
    for token, expected_selector in (("not-the-token", "#invalid-token"), (TOKEN, "#details")):
        expect(page.locator("#lane")).to_be_hidden()
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator(expected_selector)).to_be_visible()
    expect(page.locator("#model")).to_have_text(f"Model {markup}")
    expect(page.locator("#warnings")).to_contain_text("Nobody will be clear")


def test_changed_token_removes_all_data_also_while_the_service_is_down(page, start_service):
    client = start_service(token=TOKEN)
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    post_alarm(client, "a")
    page.goto(f"{client.service.url}/#token={TOKEN}")
    tap_case(page, "No. 1")
    for link_name, list_selector in (("Open cases", "#cases-list"), ("History", "#history-list")):
        page.get_by_role("link", name=link_name).tap()
        expect(page.locator(list_selector)).to_contain_text("No. 1")
    client.service.stop()
    client = start_service(token=f"{TOKEN}-changed", port=client.base_url.port)
    expect(page.locator("#invalid-token")).to_be_visible()
    client.service.stop()
    expect(page.locator("#sign-in-offline")).to_be_visible()
    expect(page.get_by_label("Token")).to_be_visible()
    for old_text in ("No. 1", "thigh", "fake"):
        expect(page.locator("body")).not_to_contain_text(old_text)  # includes hidden elements


def test_any_valid_token_works_in_the_fragment(page, start_service):
    token = "".join(map(chr, range(ord("!"), ord("~") + 1))) + "%22%41%"  # all valid characters, and literal escapes
    client = start_service(token=token)
    page.goto(client.service.url)
    for fragment_token in (token, quote(token, safe="")):
        page.evaluate("localStorage.clear()")
        expect(page.locator("#sign-in")).to_be_visible()
        page.goto(f"{client.service.url}/#token={fragment_token}")
        expect(page.locator("#lane")).to_be_visible()
        expect_banner(page, "STANDBY")
        assert page.url == f"{client.service.url}/"


def test_cross_origin_page_can_neither_post_nor_read(page, start_service, tmp_path):
    cross_origin_client = start_service()
    same_origin_client = start_service(log=tmp_path / "other.sqlite")
    page.route("**/other", lambda route: route.fulfill(body="<p>another site", content_type="text/html"))
    page.goto(f"{same_origin_client.service.url}/other")
    script = """async (url) => {
        const body = new FormData();
        body.append("front", new Blob(["clear"]));
        await fetch(`${url}/screenings`, {method: "POST", body, mode: "no-cors"}).catch(() => {});
        return fetch(`${url}/screen`).then(() => "read", () => "rejected");
    }"""
    clients = (cross_origin_client, same_origin_client)
    assert [page.evaluate(script, client.service.url) for client in clients] == ["rejected", "read"]
    assert [client.get_metric('thz_screenings_total{verdict="INCOMPLETE"}') for client in clients] == [0, 1]
