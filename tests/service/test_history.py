"""Counts, lists and CSV exports of a time range, over HTTP."""

import csv
import io
import time
from datetime import UTC, datetime

import pytest

from tests.service.conftest import CLEAR_SCAN, make_alarm_scan, seed_log


def read_csv_response(response):
    return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))


def seed_log_at(path, *times):
    seed_log(path, [(time.time() - datetime.fromisoformat(text).timestamp(), "ALARM") for text in times])


def test_range_is_exact(start_service, tmp_path):
    seed_log(tmp_path / "log.sqlite", [(61 * 60, "ALARM"), (59 * 60, "clear"), (600, "ALARM"), (1, "clear")])
    client = start_service()
    overview = client.get("/overview?hours=1").json()
    assert overview["total"]["people"] == 3
    assert (overview["periods"][0]["start"], overview["periods"][-1]["end"]) == (overview["since"], overview["until"])
    assert client.get("/overview").json()["total"]["people"] == 4

    bounds = {
        "since": client.get("/screenings/seed2").json()["time"],
        "until": client.get("/screenings/seed4").json()["time"],
    }
    assert client.get("/overview", params=bounds).json()["total"]["people"] == 2
    assert [entry["id"] for entry in client.get("/history", params=bounds).json()["entries"]] == ["seed3", "seed2"]
    rows = read_csv_response(client.get("/screenings.csv", params=bounds | {"rows": "people"}))
    assert [row["id"] for row in rows] == ["seed2", "seed3"]
    widest = client.get("/overview?since=0001-01-01T00:00&until=9999-12-31T00:00Z").json()
    assert widest["total"]["people"] == 4
    assert len(widest["periods"]) <= 93


def test_days_follow_the_local_clock_across_daylight_saving_time(start_service, tmp_path):
    seed_log_at(tmp_path / "log.sqlite", "2026-10-24T22:30Z", "2026-10-25T22:30Z", "2026-10-25T23:30Z")
    client = start_service()
    parameters = {"since": "2026-10-24", "until": "2026-10-27", "timezone": "Europe/Berlin"}
    periods = client.get("/overview", params=parameters).json()["periods"]
    assert [(datetime.fromisoformat(period["start"]), period["people"]) for period in periods] == [
        (datetime(2026, 10, 23, 22, tzinfo=UTC), 0),
        (datetime(2026, 10, 24, 22, tzinfo=UTC), 2),
        (datetime(2026, 10, 25, 23, tzinfo=UTC), 1),
    ]
    rows = read_csv_response(client.get("/screenings.csv", params=parameters | {"rows": "people"}))
    assert [(row["time"][:16], row["utc_offset"]) for row in rows] == [
        ("2026-10-25 00:30", "UTC+02:00"),
        ("2026-10-25 23:30", "UTC+01:00"),
        ("2026-10-26 00:30", "UTC+01:00"),
    ]


def test_lists_are_paged(start_service, tmp_path):
    seed_log(tmp_path / "log.sqlite", [(200 - index, "clear") for index in range(120)])
    client = start_service()
    pages = [client.get(f"/history?hours=1&offset={offset}").json() for offset in (0, 50, 100)]
    assert {page["total"] for page in pages} == {120}
    assert [entry["number"] for page in pages for entry in page["entries"]] == list(range(120, 0, -1))


def test_counts_lists_and_csv_agree_on_every_search(start_service, tmp_path):
    verdicts = ("ALARM", "ALARM", "ALARM", "clear", "clear", "UNSUITABLE", "INCOMPLETE", "UNREADABLE")
    seed_log(tmp_path / "log.sqlite", [(60, verdict) for verdict in verdicts])
    client = start_service()
    client.post_rejected()
    client.post_outcome(client.get_screen()["screening"]["id"], found=False)
    for number, found in ((1, True), (2, False), (4, True), (5, False), (6, False)):
        client.post_outcome(f"seed{number}", found=found)
    client.post_outcome("seed7", resolution="rescanned")
    client.post("/cases/close", json={"ids": ["seed8"]})
    totals = client.get("/overview?hours=1").json()["total"]
    assert totals == {
        "people": 8,
        "alarms": 3,
        "not_judged": 3,
        "rejected": 1,
        "searches": 6,
        "nothing_found": 4,
        "found": 2,
        "missed_threats": 1,
        "rescanned": 1,
        "bulk_closed": 1,
        "open": 1,
    }
    assert {name: client.get(f"/history?hours=1&filter={name}").json()["total"] for name in totals} == totals
    assert client.get("/history?filter=missed_threats").json()["entries"][0]["id"] == "seed4"
    rows = read_csv_response(client.get("/screenings.csv?rows=people"))
    assert [row["found"] for row in rows] == ["yes", "no", "", "yes", "no", "no", "", "", "no"]
    assert [row["resolution"] for row in rows[6:8]] == ["rescanned", "bulk_closed"]
    assert (rows[-1]["number"], rows[-1]["verdict"]) == ("R1", "REJECTED")


def test_spreadsheet_csv_keeps_umlauts_and_escapes_control_characters(start_service):
    client = start_service()
    client.post_screening("a", front=make_alarm_scan(232, 610), back=CLEAR_SCAN)
    client.post_outcome("a", found=False, note="=Gürtel\n\x1b[2J")
    response = client.get("/screenings.csv?rows=people")
    assert response.content.startswith(b"\xef\xbb\xbfnumber,")
    (row,) = read_csv_response(response)
    assert (row["note"], row["alarms"]) == (r"'=Gürtel\n\x1b[2J", "front: CK 0.99 at [212, 575, 252, 645]")
    assert row["model"].startswith("fake ")
    assert [row["view"] for row in read_csv_response(client.get("/screenings.csv?hours=1"))] == ["front", "back"]
    plain_response = client.get("/screenings.csv")
    assert plain_response.content.startswith(b"number,")
    assert read_csv_response(plain_response)[0]["note"] == "'=Gürtel\n\x1b[2J"


@pytest.mark.parametrize("path", ["/overview", "/history", "/screenings.csv"])
def test_invalid_range_is_rejected(start_service, path):
    client = start_service()
    for query in (
        "since=today",
        "since=2027-01-02&until=2027-01-01",
        "since=2027-01-01&hours=1",
        "hours=nan",
        "timezone=Berlin",
        "timezone=Europe",
    ):
        assert client.get(f"{path}?{query}").status_code == 422, query
