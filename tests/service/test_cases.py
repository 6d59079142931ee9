"""Cases and their outcomes, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

from tests.service.conftest import BLURRED_SCAN, CLEAR_SCAN, TOKEN, UNREADABLE_SCAN, make_alarm_scan, seed_log
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.log_queries import list_cases
from thz_jax.screening.service.attempts import LiveAttempts
from thz_jax.screening.service.page_state import build_lane_state

ALARM_SCAN = make_alarm_scan(100, 770)


def test_no_case_expires_and_all_are_reachable_oldest_first(start_service, tmp_path):
    seed_log(
        tmp_path / "log.sqlite", [(86400 * (120 - index), "clear" if index % 2 else "ALARM") for index in range(120)]
    )
    client = start_service()
    for front_scan in (ALARM_SCAN, BLURRED_SCAN, UNREADABLE_SCAN, CLEAR_SCAN):
        client.post_screening(front=front_scan, back=CLEAR_SCAN)
    client.post_screening(front=CLEAR_SCAN)
    client.service.stop()

    client = start_service()
    pages = [client.get(f"/cases?state=open&offset={offset}").json() for offset in (0, 50, 100)]
    assert [(page["total"], len(page["cases"])) for page in pages] == [(64, 50), (64, 14), (64, 0)]
    numbers = [case["number"] for page in pages for case in page["cases"]]
    assert numbers == [*range(1, 120, 2), 121, 122, 123, 125]
    screen = client.get_screen()
    assert (screen["status"], screen["open_count"], screen["open_alarm_count"]) == ("standby", 64, 61)


def test_rescanned_closes_any_case_but_an_alarm(start_service):
    client = start_service()
    client.post_screening("alarm", front=ALARM_SCAN)
    client.post_screening("incomplete", front=CLEAR_SCAN)
    client.post_screening("clear", front=CLEAR_SCAN, back=CLEAR_SCAN)
    for entry_id in ("alarm", "clear"):
        assert client.post_outcome(entry_id, resolution="rescanned").status_code == 422
    for invalid_fields in ({}, {"resolution": "rescanned", "found": True}, {"resolution": "withdrawn"}):
        assert client.post_outcome("incomplete", **invalid_fields).status_code == 422
    assert client.list_open_labels() == ["No. 1", "No. 2"]

    closed = client.post_outcome("incomplete", resolution="rescanned", found=False).json()
    assert (closed["is_open"], closed["outcome"]["resolution"], closed["outcome"]["found"]) == (
        False,
        "rescanned",
        None,
    )
    assert client.list_open_labels() == ["No. 1"]
    assert client.get("/cases?state=closed").json() == {"total": 1, "cases": [closed]}
    assert client.get("/cases?state=all").json()["total"] == 2
    assert client.get_metric('thz_outcomes_total{found="no"}') == 0


def test_consecutive_rejections_make_one_case(start_service):
    client = start_service(max_mb=0.01)
    client.post_rejected()
    client.post_screening(front=bytes(20_000))
    client.post_screening(front=CLEAR_SCAN, back=CLEAR_SCAN)
    client.post_rejected()
    first_run, second_run = client.get("/cases").json()["cases"]
    assert (first_run["label"], first_run["number"], first_run["verdict"]) == ("No. R1", None, "REJECTED")
    assert [first_run["rejection"][key] for key in ("count", "status", "operator_cause")] == [
        2,
        413,
        "The scans are too large",
    ]
    assert client.get(f"/screenings/{second_run['id']}").json() == client.get_screen()["screening"] == second_run

    assert client.post_outcome(first_run["id"], found=True).json()["outcome"]["found"] is True
    assert client.post_outcome(second_run["id"], resolution="rescanned").status_code == 200
    client.post_rejected()  # a closed run must not absorb the next person
    client.service.stop()
    client = start_service()
    assert client.list_open_labels() == ["No. R3"]
    assert client.post_screening(front=CLEAR_SCAN).json()["number"] == 2
    assert "REJECTED" not in client.get("/screenings.csv").text


def test_unauthorized_request_writes_nothing(start_service):
    client = start_service(token=TOKEN)
    authorization = {"Authorization": f"Bearer {TOKEN}"}
    assert client.post_screening(front=ALARM_SCAN).status_code == 401
    assert client.post("/screenings", headers=authorization | {"Origin": "http://other.example"}).status_code == 403
    client.headers.update(authorization)
    assert client.get("/history").json() == {"total": 0, "entries": []}
    assert [client.get_metric(f'thz_refusals_total{{status="{status}"}}') for status in (401, 403)] == [1, 1]


def test_write_from_a_stale_page_gets_409(start_service):
    client = start_service()
    client.post_screening("a", front=ALARM_SCAN)
    version = client.get_screen()["version"]
    assert client.get_screen()["version"] == version
    with ThreadPoolExecutor() as pool:
        responses = pool.map(lambda found: client.post_outcome("a", found=found, expected_revision=0), (True, False))
    stored, conflict = sorted(responses, key=lambda response: response.status_code)
    assert (stored.status_code, conflict.status_code) == (200, 409)
    screen = client.get_screen(selected="a")
    assert conflict.json()["current"] == stored.json() == screen["selected"] == screen["screening"]
    assert screen["version"] != version
    assert client.delete("/screenings/a/outcome?expected_revision=0").status_code == 409
    assert client.post_outcome("a", found=True, expected_revision=1).json()["revision"] == 2


def test_withdrawal_reopens_the_case_by_a_new_row(start_service, tmp_path):
    client = start_service()
    for screening_id in "ab":
        client.post_screening(screening_id, front=ALARM_SCAN)
    client.post_outcome("a", found=False, note="wrong person")
    for _ in range(2):  # the second request has nothing to withdraw
        withdrawn = client.delete("/screenings/a/outcome").json()
        assert (withdrawn["outcome"], withdrawn["revision"], withdrawn["is_open"]) == (None, 2, True)
    assert client.list_open_labels() == ["No. 1", "No. 2"]
    assert client.get("/overview").json()["total"]["searches"] == 0
    assert "wrong person" not in client.get("/screenings.csv").text
    assert client.delete("/screenings/unknown/outcome").status_code == 404
    with ScreeningLog(tmp_path / "log.sqlite", read_only=True) as log:
        assert log.execute_sql("SELECT resolution, note FROM outcomes") == [
            ("searched", "wrong person"),
            ("withdrawn", ""),
        ]


def test_bulk_close_affects_only_the_selected_open_cases(start_service):
    client = start_service()
    for screening_id in "abc":
        client.post_screening(screening_id, front=ALARM_SCAN)
    client.post_rejected()
    client.post_outcome("a", found=True)
    seen_time = client.get_screen()["now"]
    client.post_screening("unseen", front=ALARM_SCAN)
    assert client.post("/cases/close", json={}).status_code == 422
    assert client.post("/cases/close", json={"ids": []}).json() == {"closed": 0}
    assert client.post("/cases/close", json={"ids": ["a", "b", "unknown"]}).json() == {"closed": 1}
    assert client.post("/cases/close", json={"until": seen_time, "note": "end of shift"}).json() == {"closed": 2}
    assert client.list_open_labels() == ["No. 4"]
    outcomes = [client.get(f"/screenings/{screening_id}").json()["outcome"] for screening_id in "ac"]
    assert [(outcome["resolution"], outcome["found"], outcome["note"]) for outcome in outcomes] == [
        ("searched", True, ""),
        ("bulk_closed", None, "end of shift"),
    ]


def test_polling_cost_does_not_grow_with_the_log(tmp_path):
    def count_sql_instructions(clear_count):
        path = tmp_path / f"{clear_count}.sqlite"
        seed_log(path, [(60, "clear")] * clear_count + [(30, "ALARM")] * 5)
        instructions = []
        with ScreeningLog(path, read_only=True) as log:
            log._connection.set_progress_handler(lambda: instructions.append(None), 1)
            assert build_lane_state(LiveAttempts(None, None, None), log, "seed1", 8)["open_count"] == 5
            assert list_cases(log, "open", 50).total == 5
        return len(instructions)

    assert count_sql_instructions(300) == count_sql_instructions(3)
