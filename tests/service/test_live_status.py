"""Which attempt `GET /screen` shows: a clear verdict is never shown for another person."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.conftest import CLEAR_SCAN, TOKEN, encode_form, make_alarm_scan, make_speckle_scan, wait_until
from thz_jax.screening.service import attempts
from thz_jax.screening.service.batch_worker import BatchWorker

CLEAR_PERSON = {"front": CLEAR_SCAN, "back": CLEAR_SCAN}
ALARM_PERSON = {"front": make_alarm_scan(100, 770), "back": CLEAR_SCAN}
PERSON_A = {"front": make_speckle_scan(1), "back": make_speckle_scan(2)}


def get_live_status(client):
    """Returns the status, and the id of the entry that is shown with it."""
    screen = client.get_screen()
    return screen["status"], screen["screening"] and screen["screening"]["id"]


def cut_upload(client, body_prefix):
    with client.start_upload(body_prefix):
        wait_until(lambda: client.get_metric("thz_waiting"))
    wait_until(client.list_open_labels)


def post_with_status_503(client, monkeypatch, screening_id, scans):
    with monkeypatch.context() as patch:
        patch.setattr(BatchWorker, "is_ready", False)
        assert client.post_screening(screening_id, **scans).status_code == 503


@pytest.mark.parametrize(
    ("path", "headers", "status_code"),
    [
        ("/screenings", {"Authorization": "Bearer another-token"}, 401),
        ("/screenings", {"Origin": "http://other.example"}, 403),
        ("/screenings/", {}, 307),
    ],
)
def test_unauthorized_attempt_ends_a_clear_but_hides_no_open_alarm(start_service, path, headers, status_code):
    client = start_service(token=TOKEN, clear_s=600)
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    client.post_screening("a", **CLEAR_PERSON)
    assert get_live_status(client) == ("clear", "a")
    assert client.post(path, headers=headers).status_code == status_code
    assert get_live_status(client) == ("rescan", None)
    client.post_screening("a", **CLEAR_PERSON)
    assert get_live_status(client) == ("standby", None)

    client.post_screening("b", **ALARM_PERSON)
    client.post(path, headers=headers)
    assert get_live_status(client) == ("alarm", "b")
    assert client.get_screen()["message"].startswith("The scanner")
    client.post_outcome("b", found=False)
    assert get_live_status(client) == ("rescan", None)


def test_clear_that_arrives_after_a_later_unauthorized_attempt_is_not_shown(start_service, model):
    client = start_service(clear_s=600)
    model.unblocked.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(client.post_screening, "a", **CLEAR_PERSON)
        wait_until(lambda: model.batches)
        assert client.post("/screenings", headers={"Origin": "null"}).status_code == 403
        assert get_live_status(client) == ("pending", None)
        model.unblocked.set()
    assert get_live_status(client) == ("rescan", None)
    client.post_screening("a", **CLEAR_PERSON)
    assert get_live_status(client) == ("standby", None)


def test_ended_clear_never_returns(start_service, monkeypatch):
    client = start_service(clear_s=600)
    client.post_screening("a", **PERSON_A)
    client.post_screening("a", **PERSON_A)
    assert get_live_status(client) == ("standby", None)
    assert client.get_screen()["last_label"] == "No. 1"
    post_with_status_503(client, monkeypatch, "a", PERSON_A)
    client.post_screening("a", **PERSON_A)
    assert get_live_status(client)[0] == "rescan"

    client.post_screening("b", **CLEAR_PERSON)
    with monkeypatch.context() as patch:
        patch.setattr(BatchWorker, "is_ready", False)
        assert get_live_status(client) == ("standby", None)
    assert get_live_status(client) == ("standby", None)
    client.service.stop()

    client = start_service(clear_s=0.05)
    client.post_screening("b", **CLEAR_PERSON)
    assert get_live_status(client) == ("standby", None)
    client.post_screening("c", **CLEAR_PERSON)
    assert wait_until(lambda: client.get_screen()["last_label"]) == "No. 3"


@pytest.mark.parametrize("screening_id", ["a", None])
@pytest.mark.parametrize("failure", ["503", "cut_in_last_view", "cut_in_first_view", "cut_before_body"])
def test_resent_request_does_not_cover_a_newer_alarm(start_service, monkeypatch, failure, screening_id):
    client = start_service(clear_s=600)
    if failure == "503":
        post_with_status_503(client, monkeypatch, screening_id, PERSON_A)
    else:
        body = encode_form(**PERSON_A)
        cut_indices = {"cut_in_last_view": body.rindex(b"kle"), "cut_in_first_view": body.index(b"kle")}
        cut_upload(client, body[: cut_indices.get(failure, 0)])
    client.post_screening("b", **ALARM_PERSON)
    resent = client.post_screening(screening_id, **PERSON_A).json()
    assert resent["verdict"] == "clear"
    assert get_live_status(client) == ("alarm", "b")
    assert client.get_screen()["late"] == resent

    if failure == "cut_before_body":  # any request can be the retry, until the window has passed
        monkeypatch.setattr(attempts, "_UNIDENTIFIED_RETRY_WINDOW_S", 0)
    client.post_screening("c", **CLEAR_PERSON)
    assert get_live_status(client) == ("clear", "c")
    assert client.get_screen()["late"] is None


def test_retry_is_shown_directly_after_its_own_failures(start_service, monkeypatch):
    client = start_service(clear_s=600)
    client.post_screening("earlier", **ALARM_PERSON)
    post_with_status_503(client, monkeypatch, "a", PERSON_A)
    post_with_status_503(client, monkeypatch, "a", PERSON_A)
    client.post_screening("earlier", **ALARM_PERSON)
    assert client.get_screen()["message"] == "The service could not take the scans"
    client.post_screening("a", **PERSON_A)
    assert get_live_status(client) == ("clear", "a")


def test_verdict_that_was_logged_after_a_timeout_is_shown_for_its_retry(start_service, model):
    client = start_service(clear_s=600, timeout_s=0.5)
    model.unblocked.clear()
    assert client.post_screening("a", **PERSON_A).status_code == 504
    model.unblocked.set()
    wait_until(lambda: client.get("/screenings/a").is_success and client.get("/health").is_success)
    assert get_live_status(client)[0] == "rescan"
    client.post_screening("a", **PERSON_A)
    assert get_live_status(client) == ("clear", "a")


def test_late_alarm_ends_the_newer_clear_and_is_an_open_case(start_service, monkeypatch):
    client = start_service(clear_s=600)
    post_with_status_503(client, monkeypatch, "a", ALARM_PERSON)
    client.post_screening("b", **CLEAR_PERSON)
    client.post_screening("a", **ALARM_PERSON)
    screen = client.get_screen()
    assert (screen["status"], screen["late"]["id"], screen["open_alarm_count"]) == ("standby", "a", 1)
