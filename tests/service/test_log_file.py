"""The service's log when its file is moved, replaced, locked or copied."""

import contextlib
import shutil
import sqlite3

import pytest

from tests.service.conftest import CLEAR_SCAN, seed_log, wait_until
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.service import server

READ_PATHS = ("/overview?hours=1", "/history", "/screen", "/cases", "/screenings.csv", "/screenings/a")


@pytest.fixture
def log_file(tmp_path):
    return tmp_path / "log.sqlite"


def post_person(client, screening_id):
    return client.post_screening(screening_id, front=CLEAR_SCAN, back=CLEAR_SCAN).status_code


def list_screening_ids(path):
    with ScreeningLog(path) as log:
        return [screening.id for screening in log.iter_screenings()]


def test_moved_log_keeps_every_verdict_and_stops_the_service(start_service, log_file):
    client = start_service()
    assert [post_person(client, screening_id) for screening_id in "ab"] == [200, 200]
    moved_file = log_file.rename(log_file.with_name("moved.sqlite"))
    assert {client.get(path).status_code for path in READ_PATHS} == {200}
    assert not log_file.exists()
    health = client.get("/health")
    assert health.status_code == post_person(client, "c") == 503
    assert "was moved or deleted" in health.json()["warnings"][0]
    assert client.post_outcome("a", found=True).status_code == 500
    client.service.stop()
    assert list_screening_ids(moved_file) == ["a", "b"]
    assert start_service().post_screening(front=CLEAR_SCAN).json()["number"] == 1


def test_service_continues_when_the_log_is_moved_back(start_service, log_file):
    client = start_service()
    moved_file = log_file.rename(log_file.with_name("moved.sqlite"))
    assert post_person(client, "a") == 503
    moved_file.rename(log_file)
    assert wait_until(client.list_open_labels) == ["No. R1"]
    assert post_person(client, "a") == client.get("/health").status_code == 200


@pytest.mark.parametrize("keeps_inode", [False, True])
def test_replaced_log_stops_the_service_and_is_not_modified(start_service, log_file, keeps_inode):
    other_file = log_file.with_name("other.sqlite")
    seed_log(other_file, [(60, "ALARM")])
    client = start_service()
    post_person(client, "a")
    if keeps_inode:
        wait_until(lambda: log_file.with_name("log.sqlite-wal").stat().st_size == 0)
        client.post("/cases/close", json={"ids": []})  # takes the writer's lock, so the checkpoint has ended
        shutil.copyfile(other_file, log_file)
    else:
        other_file.replace(log_file)
    assert post_person(client, "b") in (500, 503)
    health = client.get("/health")
    assert health.status_code == 503
    assert ("overwritten" if keeps_inode else "replaced") in health.json()["warnings"][0]
    client.service.stop()
    assert list_screening_ids(log_file) == ["seed1"]


def test_deleted_wal_loses_nothing(start_service, log_file):
    client = start_service()
    post_person(client, "a")
    log_file.with_name("log.sqlite-wal").unlink()
    assert post_person(client, "b") == 503
    client.service.stop()
    assert list_screening_ids(log_file) == ["a"]


def test_copies_hold_everything_while_another_program_has_the_log_open(start_service, log_file):
    client = start_service()
    post_person(client, "a")
    with contextlib.closing(sqlite3.connect(f"{log_file.as_uri()}?mode=ro", uri=True)) as connection:
        connection.execute("VACUUM INTO ?", [str(log_file.with_name("backup.sqlite"))])
        post_person(client, "b")
        client.service.stop()
        shutil.copyfile(log_file, log_file.with_name("copy.sqlite"))
    assert list_screening_ids(log_file.with_name("backup.sqlite")) == ["a"]
    assert list_screening_ids(log_file.with_name("copy.sqlite")) == ["a", "b"]


def test_health_is_503_while_the_log_is_locked(start_service, log_file, monkeypatch):
    monkeypatch.setattr(server, "_LOG_BUSY_TIMEOUT_S", 0.05)
    client = start_service()
    post_person(client, "a")
    with contextlib.closing(sqlite3.connect(log_file, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert client.post_outcome("a", found=True).status_code == 500
        assert client.get("/health").status_code == 503
        assert {client.get(path).status_code for path in READ_PATHS} == {200}
    wait_until(lambda: client.get("/health").status_code == 200)
