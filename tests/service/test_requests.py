"""The HTTP API of the screening service, with a fake model."""

import csv
import io
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.conftest import (
    BLUR_CAUSE,
    BLUR_OPERATOR_CAUSE,
    BLURRED_SCAN,
    CLEAR_SCAN,
    CRASHING_SCAN,
    TOKEN,
    UNREADABLE_SCAN,
    FakeModel,
    make_alarm_scan,
    make_speckle_scan,
    wait_until,
)
from tfds_thz.errors import InputError
from thz_jax.inference.model import Model
from thz_jax.quality.checks import CHECKS, COLOUR_IMAGE_CAUSE
from thz_jax.quality.drift_monitor import DRIFT_WINDOW_SIZE
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.records import ViewRecord
from thz_jax.screening.service.body_regions import get_body_region_name
from thz_jax.screening.service.operator_causes import describe_view_cause
from thz_jax.screening.service.settings import ServiceSettings

ALARM_SCAN = make_alarm_scan(100, 770)
PROTECTED_ROUTES = [
    *(("GET", path) for path in ("/screenings/a", "/screenings.csv", "/health", "/metrics", "/screen", "/overview")),
    *(("GET", path) for path in ("/cases", "/history")),
    *(("POST", path) for path in ("/screenings", "/screenings/a/outcome", "/cases/close", "/reload")),
    ("DELETE", "/screenings/a/outcome"),
]


def post_while_model_is_blocked(client, model, requests):
    """Enqueues all `requests`, in order, while the model is blocked on another one. Returns their responses."""
    model.unblocked.clear()
    model.batches.clear()
    with ThreadPoolExecutor(len(requests) + 1) as pool:
        pool.submit(client.post_screening, front=CLEAR_SCAN)
        wait_until(lambda: model.batches)
        futures = []
        for request in requests:
            futures.append(pool.submit(client.post_screening, **request))
            wait_until(lambda: client.get_metric("thz_waiting") == len(futures) + 1)
        client.get("/health")  # after this round trip the last form has been read
        model.unblocked.set()
    return [future.result() for future in futures]


def collect_protected_status_codes(client, headers):
    return {client.request(method, path, headers=headers).status_code for method, path in PROTECTED_ROUTES}


def test_person_is_clear_only_if_all_views_are_clear(start_service):
    client = start_service()
    cases = [
        ({"front": CLEAR_SCAN, "back": CLEAR_SCAN}, "clear", []),
        ({"front": CLEAR_SCAN, "back": ALARM_SCAN}, "ALARM", []),
        ({"front": ALARM_SCAN}, "ALARM", ["back"]),
        ({"front": BLURRED_SCAN, "back": CLEAR_SCAN}, "UNSUITABLE", []),
        ({"front": BLURRED_SCAN, "back": UNREADABLE_SCAN}, "UNREADABLE", []),
        ({"front": CLEAR_SCAN, "back": b""}, "UNREADABLE", []),
        ({"back": CLEAR_SCAN}, "INCOMPLETE", ["front"]),
        ({}, "INCOMPLETE", ["front", "back"]),
    ]
    for number, (views, verdict, missing_views) in enumerate(cases, 1):
        screening = client.post_screening(f"p{number}", **views).json()
        assert (screening["number"], screening["verdict"], screening["missing"]) == (number, verdict, missing_views)
        assert list(screening["views"]) == list(views)
        assert client.get(f"/screenings/p{number}").json() == screening
    assert client.get("/screenings/p4").json()["views"]["front"] == {
        "verdict": "UNSUITABLE",
        "cause": BLUR_CAUSE,
        "operator_cause": BLUR_OPERATOR_CAUSE,
        "alarms": [],
    }
    assert client.get_metric('thz_screenings_total{verdict="INCOMPLETE"}') == 2
    assert client.get("/screenings/unknown").status_code == 404


def test_response_includes_body_region_and_model(start_service, model):
    scan = make_alarm_scan(232, 610)
    screening = start_service(mirrored="back").post_screening(front=scan, back=scan).json()
    (front_alarm,) = screening["views"]["front"]["alarms"]
    (back_alarm,) = screening["views"]["back"]["alarms"]
    assert front_alarm["box_xyxy"] == back_alarm["box_xyxy"] == [212, 575, 252, 645]
    assert (front_alarm["name"], front_alarm["full_name"], front_alarm["score"]) == ("CK", "ceramic knife (CK)", 0.99)
    assert front_alarm["place"] == back_alarm["place"] == "left thigh"  # "right thigh" in an unmirrored back view
    assert screening["model"]["name"] == "fake"
    assert screening["model"]["threshold"] == model.operating_point.threshold


@pytest.mark.parametrize(
    ("view_name", "x", "y", "expected_name"),
    [  # near the median centres of the public dataset's body regions LA, RA, LL, RT, C, S, W, B and N
        ("front", 285, 208, "left upper arm"),
        ("back", 63, 157, "left forearm"),
        ("front", 55, 180, "right forearm"),
        ("front", 235, 769, "left lower leg"),
        ("back", 101, 768, "left lower leg"),
        ("front", 116, 580, "right thigh"),
        ("back", 231, 632, "right thigh"),
        ("front", 184, 348, "chest, left side"),
        ("front", 175, 423, "belly, middle"),
        ("back", 140, 478, "waist, left side"),
        ("back", 178, 395, "lower back, middle"),
        ("back", 206, 556, "right buttock"),
        ("side", 206, 556, ""),
    ],
)
def test_body_region_uses_anatomical_left_and_right(view_name, x, y, expected_name):
    assert get_body_region_name(view_name, (x - 10, y - 10, x + 10, y + 10)) == expected_name


def test_retry_is_idempotent_across_restarts(start_service, model):
    client = start_service()
    original = client.post_screening("a", front=CLEAR_SCAN, back=ALARM_SCAN).json()
    client.service.stop()
    client = start_service()
    assert client.post_screening("a", back=ALARM_SCAN, front=CLEAR_SCAN).json() == original
    assert client.post_screening("a", front=ALARM_SCAN, back=CLEAR_SCAN).status_code == 409
    assert model.batches == []
    assert client.get_metric('thz_screenings_total{verdict="ALARM"}') == 0
    assert [client.post_screening(front=CLEAR_SCAN, back=CLEAR_SCAN).json()["number"] for _ in range(2)] == [2, 3]


def test_repeated_scans_are_unsuitable_across_a_restart_but_a_retry_is_not(start_service):
    client = start_service()
    scans = {"front": make_speckle_scan(1), "back": make_speckle_scan(2)}
    original = client.post_screening("a", **scans).json()
    assert original["verdict"] == "clear"
    same_views = client.post_screening(front=make_speckle_scan(3), back=make_speckle_scan(3)).json()
    assert same_views["verdict"] == "UNSUITABLE"
    assert "the front view of this screening" in same_views["views"]["back"]["cause"]
    client.service.stop()

    client = start_service()
    assert client.post_screening("a", **scans).json() == original
    frozen = client.post_screening("b", **scans).json()
    assert (frozen["verdict"], frozen["is_open"]) == ("UNSUITABLE", True)
    assert "the back view of screening 1" in frozen["views"]["back"]["cause"]
    assert frozen["views"]["back"]["operator_cause"] == "The scanner sent the same scan again"


def test_repeat_is_detected_within_one_batch(start_service, model):
    scans = {"front": make_speckle_scan(1), "back": make_speckle_scan(2)}
    responses = post_while_model_is_blocked(start_service(), model, [scans, scans])
    assert [response.json()["verdict"] for response in responses] == ["clear", "UNSUITABLE"]


def test_every_validation_cause_has_specific_operator_words():
    for cause in (*(check.cause for check in CHECKS.values()), COLOUR_IMAGE_CAUSE):
        text = describe_view_cause(ViewRecord(name="front", verdict="UNSUITABLE", cause=cause))
        assert text != "The scan looks unusual", cause
        assert len(text) <= 60
    unreadable = ViewRecord(name="front", verdict="UNREADABLE", cause="not an image that Pillow reads")
    assert describe_view_cause(unreadable) == "The scan could not be read"


def test_pending_requests_share_a_batch_and_get_separate_verdicts(start_service, model):
    client = start_service()
    repeated_request = {"screening_id": "a", "front": CLEAR_SCAN, "back": CLEAR_SCAN}
    requests = [
        {"front": UNREADABLE_SCAN},
        {"front": CLEAR_SCAN, "back": ALARM_SCAN},
        repeated_request,
        repeated_request,
    ]
    screenings = [response.json() for response in post_while_model_is_blocked(client, model, requests)]
    assert [len(batch) for batch in model.batches] == [1, 7]
    assert [(screening["number"], screening["verdict"]) for screening in screenings] == [
        (2, "UNREADABLE"),
        (3, "ALARM"),
        (4, "clear"),
        (4, "clear"),
    ]
    assert client.get_metric('thz_screenings_total{verdict="clear"}') == 1


def test_failed_request_does_not_fail_the_rest_of_its_batch(start_service, model):
    client = start_service()
    requests = [{"front": CLEAR_SCAN}, {"front": CRASHING_SCAN}, {"screening_id": "a", "front": CLEAR_SCAN}]
    responses = post_while_model_is_blocked(client, model, requests)
    assert [response.status_code for response in responses] == [200, 500, 200]
    requests = [
        {"screening_id": "b", "front": CLEAR_SCAN},
        {"screening_id": "b", "front": UNREADABLE_SCAN},
        {"front": CLEAR_SCAN},
    ]
    responses = post_while_model_is_blocked(client, model, requests)
    assert [response.status_code for response in responses] == [200, 409, 200]
    assert client.post_screening(front=CLEAR_SCAN).json()["number"] == 7


def test_no_verdict_is_returned_if_the_log_write_fails(start_service, monkeypatch):
    client = start_service()

    def raise_disk_full(*_, **__):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(ScreeningLog, "_insert_row", raise_disk_full)
        response = client.post_screening("a", front=CLEAR_SCAN, back=CLEAR_SCAN)
        health = client.get("/health")
        screen = client.get_screen()
    assert (response.status_code, response.json()) == (500, {"detail": "the screening failed: the disk is full"})
    assert health.status_code == 503
    assert "the log cannot be written: the disk is full" in health.json()["warnings"][0]
    assert (screen["status"], screen["screening"], screen["message"]) == ("rescan", None, "The screening failed")

    wait_until(lambda: client.get("/health").status_code == 200)  # without any further request
    assert wait_until(client.list_open_labels) == ["No. R1"]
    assert client.get("/health").json()["warnings"] == ["The last screening failed: the disk is full"]
    assert client.post_screening("a", front=CLEAR_SCAN, back=CLEAR_SCAN).json()["number"] == 1
    assert client.get("/health").json()["warnings"] == []


def test_full_queue_and_stalled_model_reject_requests(start_service, model):
    client = start_service(max_waiting=2, timeout_s=1.5)
    model.unblocked.clear()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.post_screening, "running", front=ALARM_SCAN)
        wait_until(lambda: model.batches)
        queued = pool.submit(client.post_screening, "queued", front=CLEAR_SCAN)
        wait_until(lambda: client.get_metric("thz_waiting") == 2)
        rejected = client.post_screening(front=CLEAR_SCAN)
    assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
    assert "busy" in rejected.text
    assert running.result().status_code == queued.result().status_code == 504
    wait_until(lambda: client.get("/health").status_code == 503)
    assert client.get_metric('thz_warning{kind="stuck"}') == 1
    assert client.post_screening(front=CLEAR_SCAN).status_code == 503

    model.unblocked.set()
    wait_until(lambda: client.get("/health").status_code == 200)
    assert client.get("/screenings/running").json()["verdict"] == "ALARM"  # logged although its request timed out
    assert client.post_screening(front=UNREADABLE_SCAN).json()["number"] == 2
    assert client.get("/screenings/queued").status_code == 404


def test_late_clear_retry_does_not_replace_the_next_alarm_on_screen(start_service, model, monkeypatch):
    client = start_service()
    with monkeypatch.context() as patch:
        patch.setattr(model, "judge", None)
        assert client.post_screening("a", front=CLEAR_SCAN, back=CLEAR_SCAN).status_code == 500
    client.post_screening("b", front=ALARM_SCAN, back=CLEAR_SCAN)
    assert client.post_screening("a", front=CLEAR_SCAN, back=CLEAR_SCAN).json()["verdict"] == "clear"
    assert client.get("/screen").json()["screening"]["id"] == "b"


def test_invalid_requests_are_rejected_with_a_reason(start_service, model):
    client = start_service(max_mb=0.01)
    upload = ("scan.png", CLEAR_SCAN)
    form_headers = {"content-type": "multipart/form-data; boundary=b"}
    part_header = b'--b\r\nContent-Disposition: form-data; name="%s"; filename="a"\r\n\r\n'
    cases = [
        ({"files": {"front": upload, "side": upload}}, 422, "front, back and id"),
        ({"files": [("front", upload), ("back", upload), ("back", upload)]}, 422, "back was sent twice"),
        ({"files": {"front": upload, "id": upload}}, 422, "id must be text"),
        ({"files": {"front": upload, "id": (None, "a/b")}}, 422, "id must have"),
        ({"json": {}}, 415, "multipart"),
        ({"content": b"malformed", "headers": form_headers}, 400, "multipart"),
        ({"content": b"", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": b"--b\r\nA: b\r\n\r\nclear\r\n--b--", "headers": form_headers}, 400, "no name"),
        ({"files": {"front": ("scan.png", bytes(10_001))}}, 413, "Too Large"),
        ({"content": iter([part_header % b"front", *[bytes(4000)] * 3]), "headers": form_headers}, 413, "0.01 MB"),
    ]
    for request, expected_status, expected_text in cases:
        response = client.post("/screenings", **request)
        assert response.status_code == expected_status, response.text
        assert expected_text in response.text
    assert model.batches == []
    assert client.get_metric('thz_refusals_total{status="413"}') == 2


def test_outcomes_are_validated_and_exported(start_service):
    client = start_service()
    client.post_screening("a", front=ALARM_SCAN, back=CLEAR_SCAN)
    assert client.post("/screenings/a/outcome", json={"found": True}).json()["outcome"]["found"] is True
    assert client.post("/screenings/a/outcome", json={"found": False, "note": "=1+1"}).status_code == 200
    for body, content_type, expected_text in (
        (b'{"found": "maybe"}', "application/json", "found"),
        (b'{"found": NaN}', "application/json", "found"),
        (rb'{"found": true, "note": "\ud83d"}', "application/json", "note"),  # a lone surrogate
        ('{"found": true, "note": "Gürtel"}'.encode("latin-1"), "text/plain", "Content-Type"),
    ):
        response = client.post("/screenings/a/outcome", content=body, headers={"Content-Type": content_type})
        assert response.status_code == 422
        assert expected_text in response.json()["detail"]
    assert client.post("/screenings/b/outcome", json={"found": True}).status_code == 404
    rows = csv.DictReader(io.StringIO(client.get("/screenings.csv").text))
    assert [(row["view"], row["found"], row["note"]) for row in rows] == [
        ("front", "no", "'=1+1"),
        ("back", "no", "'=1+1"),
    ]
    totals = client.get("/overview?hours=720&utc_offset_s=19800").json()["total"]
    nonzero_totals = {name: count for name, count in totals.items() if count}
    assert nonzero_totals == {"people": 1, "alarms": 1, "searches": 1, "nothing_found": 1}


def test_openapi_document_matches_the_form_and_the_response(start_service):
    client = start_service(views=3)
    document = client.get("/openapi.json").json()
    operation = document["paths"]["/screenings"]["post"]
    form_fields = operation["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    assert list(form_fields) == ["view1", "view2", "view3", "id"]
    assert operation["operationId"] == "screen_person"
    screening = client.post_screening(view1=CLEAR_SCAN, view2=CLEAR_SCAN, view3=CLEAR_SCAN).json()
    assert screening["verdict"] == "clear"
    assert set(screening) == set(document["components"]["schemas"]["Screening"]["required"])


def test_openapi_names_used_by_generated_clients_are_stable(start_service):
    document = start_service().get("/openapi.json").json()
    operations = [operation for methods in document["paths"].values() for operation in methods.values()]
    assert {operation["operationId"]: operation["tags"] for operation in operations} == {
        "screen_person": ["screenings"],
        "get_screening": ["screenings"],
        "record_outcome": ["screenings"],
        "withdraw_outcome": ["screenings"],
        "list_cases": ["screenings"],
        "close_cases": ["screenings"],
        "export_log": ["screenings"],
        "health": ["upkeep"],
        "metrics": ["upkeep"],
        "reload_model": ["upkeep"],
    }
    expected_schemas = {"Alarm", "Health", "Model", "Outcome", "Refusal", "Screening", "Search", "View"}
    expected_schemas |= {"CasePage", "CaseSelection", "ClosedCases", "Rejection", "RejectionRun", "RevisionConflict"}
    assert set(document["components"]["schemas"]) == expected_schemas


def test_service_is_ready_after_compiling_and_reloads_without_downtime(start_service, model):
    new_model = FakeModel("new")
    client = start_service(iter([model, new_model]).__next__, compile_model=False)
    assert client.get("/health").status_code == client.post_screening(front=CLEAR_SCAN).status_code == 503
    client.service.reload()
    new_model.unblocked.clear()
    with ThreadPoolExecutor() as pool:
        reload_future = pool.submit(client.post, "/reload")
        wait_until(lambda: new_model.batches)
        assert client.post_screening("a", front=CLEAR_SCAN).json()["model"]["name"] == "fake"
        new_model.unblocked.set()
    assert reload_future.result().json()["model"]["name"] == "new"
    assert client.post_screening(front=CLEAR_SCAN).json()["model"]["name"] == "new"
    assert client.get("/screenings/a").json()["model"]["name"] == "fake"
    assert 'name="new"' in client.get("/metrics").text


def test_failed_reload_keeps_the_current_model(start_service, model):
    crashing_model = FakeModel()
    crashing_model.judge = lambda scans: 1 / 0
    invalid_model_by_message = {
        "cannot clear any scan": FakeModel(calibration={}),
        "other views": FakeModel(views=("side",)),
        "by zero": crashing_model,
    }
    client = start_service(iter([model, *invalid_model_by_message.values(), model]).__next__)
    for message in invalid_model_by_message:
        assert message in client.post("/reload").json()["detail"]
        health = client.get("/health")
        assert health.status_code == 200
        assert message in health.json()["warnings"][0]
        assert client.post_screening(front=CLEAR_SCAN, back=CLEAR_SCAN).json()["verdict"] == "clear"
    assert client.post("/reload").json()["warnings"] == []
    assert client.get_metric('thz_warning{kind="reload"}') is None


def test_reload_warns_of_a_threshold_that_rests_on_two_scans(start_service, model):
    class WarningModel(FakeModel):
        warning_messages = Model.warning_messages

    calibration = model.card.calibration[model.mode].model_copy(update={"clean_scans": 2, "alarm_scores": (0.2, 0.1)})
    new_model = WarningModel(calibration={model.mode: calibration})
    client = start_service(iter([model, new_model]).__next__)
    assert client.get("/health").json()["warnings"] == []
    (warning,) = client.post("/reload").json()["warnings"]
    assert calibration.format_sample_size_warning(new_model.operating_point.max_pfa) in new_model.warning_messages
    assert all(message in warning for message in new_model.warning_messages)
    assert client.get_metric('thz_warning{kind="model"}') == 1


def test_drift_warning_appears_on_all_endpoints_and_survives_reload_and_restart(start_service, model):
    # In the calibration every empty scan has a box with score 0.1, whereas the clear scans below have no box.
    calibration = model.card.calibration[model.mode]
    calibration = calibration.model_copy(update={"alarm_scores": (0.1,) * calibration.clean_scans})
    drifted_model = FakeModel(calibration={model.mode: calibration})
    client = start_service(lambda: drifted_model)
    for number in (*range(DRIFT_WINDOW_SIZE // 2 - 1), 0, 0):  # the two retries add no scan to the window
        client.post_screening(f"p{number}", front=CLEAR_SCAN, back=CLEAR_SCAN)
    assert client.get_metric("thz_warnings") == 0
    client.post_screening(front=CLEAR_SCAN, back=CLEAR_SCAN)
    assert wait_until(lambda: client.get_metric('thz_warning{kind="scores"}')) == 1
    health = client.get("/health")
    assert health.status_code == 200
    assert "score far lower" in health.text
    assert client.get("/screen").json()["warnings"] == health.json()["warnings"]
    assert client.post("/reload").json()["warnings"] == health.json()["warnings"]
    client.service.stop()

    recalibrated_model = FakeModel(calibration={model.mode: calibration.model_copy(update={"alarm_scores": ()})})
    client = start_service(iter([drifted_model, recalibrated_model]).__next__)
    assert client.get("/health").json()["warnings"] == health.json()["warnings"]
    assert client.post("/reload").json()["warnings"] == []


def test_every_counter_starts_at_zero(start_service):
    client = start_service()
    names = [
        f'thz_refusals_total{{status="{status}"}}' for status in (400, 401, 403, 408, 409, 413, 415, 422, 500, 503, 504)
    ]
    names += [
        'thz_outcomes_total{found="yes"}',
        'thz_outcomes_total{found="no"}',
        'thz_screenings_total{verdict="ALARM"}',
    ]
    assert {client.get_metric(name) for name in names} == {0}


def test_cross_site_and_proxied_requests_are_forbidden(start_service):
    client = start_service()
    for headers in (
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example", "Origin": "http://other.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.other.example"},
        {"X-Forwarded-For": "192.0.2.1"},
    ):
        assert collect_protected_status_codes(client, headers) == {403}, headers
    for headers in ({"Origin": client.service.url}, {"Host": "localhost:8000"}, {"Host": "[::1]:8000"}):
        assert client.get("/health", headers=headers).status_code == 200
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")  # as nginx sends it by default
        assert connection.recv(12) == b"HTTP/1.1 403"
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]


def test_token_is_required_on_all_data_routes(start_service):
    client = start_service(token=TOKEN)
    for authorization in (b"", b"Bearer", b"Bearer " + TOKEN[:-1].encode(), b"Bearer \xe9"):
        assert collect_protected_status_codes(client, {"Authorization": authorization}) == {401}
    valid_headers = {"Authorization": f"Bearer {TOKEN}", "Host": "lane1.example"}
    assert not collect_protected_status_codes(client, valid_headers) & {401, 403}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"host": host}, "requires a token") for host in ("0.0.0.0", "", "::", "192.0.2.1", "lane1.example")),
        ({"token": ""}, "at least 16"),
        ({"port": 70000}, "port must be"),
        ({"timeout_s": float("nan")}, "timeout_s must be positive"),
    ],
)
def test_unsafe_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        ServiceSettings(**settings)


def test_startup_errors_create_no_log_file(start_service, tmp_path):
    used_port = start_service().base_url.port
    log_file = tmp_path / "other.sqlite"
    for settings, message in (
        ({"port": used_port}, "in use"),
        ({"mirrored": "side"}, "one of"),
        ({"views": "id"}, "named id"),
    ):
        with pytest.raises(InputError, match=message):
            start_service(log=log_file, **settings)
    assert not log_file.exists()
