import csv
import sqlite3
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support import make_detections
from thz_jax import InputError
from thz_jax.inference.result import ScanResult
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.screening.log import FORMAT_VERSION, IdempotencyConflictError, ScreeningLog
from thz_jax.screening.log_queries import TimeRange, count_entries, count_open_cases, list_entries
from thz_jax.screening.records import ModelInfo, ViewRecord, compute_scans_digest

BOTH_VIEWS = ("front", "back")
MODEL_INFO = ModelInfo(
    model="m", weights_crc32=255, classes=("CK",), mode="fast", precision="float32", operating_point=OperatingPoint()
)


def make_views(**verdicts):
    return [ViewRecord(name=name, verdict=verdict) for name, verdict in verdicts.items()]


@pytest.fixture
def log(tmp_path):
    with ScreeningLog(tmp_path / "log.sqlite") as log:
        yield log


def test_screening_is_immediately_visible_to_another_connection(log):
    detections = make_detections((0, 0.9, 0, 0, 50, 100), (0, 0.1, 60, 0, 70, 9))
    result = ScanResult(
        boxes_xyxy=detections.boxes_xyxy,
        scores=detections.scores,
        labels=detections.labels,
        classes=("CK",),
        operating_point=OperatingPoint(),
        intensity_rule=2,
        size_hw=(200, 100),
        window_xyxy=(0, 0, 100, 200),
        pixels=np.full((200, 100), 99, np.uint8),
    )
    screening, is_new = log.add_screening([ViewRecord.from_result("front", result)], BOTH_VIEWS, MODEL_INFO)
    with ScreeningLog(log.path) as second_connection:
        assert second_connection.get_screening(screening.id) == screening
        assert second_connection.get_screening("other") is None
    assert is_new is True
    assert (screening.number, screening.verdict, screening.missing) == (1, "ALARM", ("back",))
    assert screening.model == MODEL_INFO
    (alarm,) = screening.views[0].alarms
    assert (alarm.full_name, alarm.box_xyxy) == ("ceramic knife (CK)", (0, 0, 50, 100))
    assert alarm.outline_xyxy == (18, 28, 167.5, 449), "the upper left quarter of the body"


def test_add_screening_is_idempotent_and_rejects_reused_id_with_other_scans(log):
    digest = compute_scans_digest({"front": b"1", "back": b"2"})
    assert digest == compute_scans_digest({"back": b"2", "front": b"1"})

    def add_screening(index):
        views = make_views(front="clear", back="clear")
        _, is_new = log.add_screening(views, BOTH_VIEWS, MODEL_INFO, id=f"p{index % 5}", digest=digest)
        return is_new

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(add_screening, range(20))) == 5
    swapped_digest = compute_scans_digest({"front": b"2", "back": b"1"})
    with pytest.raises(IdempotencyConflictError, match="p1"):
        log.add_screening(make_views(front="ALARM"), BOTH_VIEWS, MODEL_INFO, id="p1", digest=swapped_digest)
    assert [screening.number for screening in log.iter_screenings()] == [1, 2, 3, 4, 5]


def test_latest_outcome_supersedes_earlier_ones(log):
    for screening_id, verdict in zip("abcde", ("ALARM", "ALARM", "ALARM", "clear", "UNSUITABLE"), strict=True):
        log.add_screening(make_views(front=verdict), 1, MODEL_INFO, id=screening_id)
    for screening_id, was_found in (("a", False), ("b", False), ("a", True), ("d", False)):
        assert log.add_outcome(screening_id, was_found).outcome.found == was_found
    assert log.add_outcome("unknown", True) is None
    assert [entry.id for entry in list_entries(log, TimeRange(), "nothing_found", 9).entries] == ["d", "b"]
    counts = {name: count for name, count in count_entries(log, TimeRange()).items() if count}
    assert counts == {
        "people": 5,
        "alarms": 3,
        "not_judged": 1,
        "searches": 3,
        "nothing_found": 2,
        "found": 1,
        "open": 2,
    }


def test_later_view_closes_or_reopens_a_case(log):
    """The watch adds a person's views one at a time."""
    for screening_id, back_verdict in (("a", "clear"), ("b", "ALARM")):
        screening, _ = log.add_screening(make_views(front="clear"), BOTH_VIEWS, MODEL_INFO, id=screening_id)
        assert screening.is_open
        if back_verdict == "ALARM":
            assert not log.add_outcome(screening_id, None, resolution="rescanned").is_open
        with log.transaction():
            log._insert_views(screening.number, 0, make_views(back=back_verdict), (), MODEL_INFO)
        assert log.get_screening(screening_id).is_open == (back_verdict == "ALARM")


def test_format_1_log_is_upgraded_without_open_cases(tmp_path, log):
    def describe_schema(database):
        objects = database.execute_sql("SELECT type, name FROM sqlite_master ORDER BY name")
        return [(name, database.execute_sql("SELECT * FROM pragma_table_info(?)", name)) for _, name in objects]

    with zipfile.ZipFile(Path(__file__).parents[1] / "stored" / "format_5.zip") as archive:
        old_path = Path(archive.extract("log_1.sqlite", tmp_path))
        expected_csv = archive.read("log_1.csv")
    for _ in range(2):  # the second time, there is nothing to upgrade
        with ScreeningLog(old_path) as old_log:
            assert "".join(old_log.iter_csv_chunks()).encode() == expected_csv
            assert count_open_cases(old_log).total == 0
    with ScreeningLog(old_path) as old_log:
        assert old_log.execute_sql("PRAGMA user_version") == [(FORMAT_VERSION,)]
        assert describe_schema(old_log) == describe_schema(log)
        screenings = list(old_log.iter_screenings())
        assert any(screening.verdict != "clear" and not screening.outcome for screening in screenings)
        assert {screening.outcome.resolution for screening in screenings if screening.outcome} == {"searched"}
        added, _ = old_log.add_screening(make_views(front="ALARM"), 1, MODEL_INFO, speckle_hashes=[bytes(128)])
        assert (added.number, count_open_cases(old_log)) == (len(screenings) + 1, (1, 1))


def test_reader_neither_creates_nor_writes_the_file(log, tmp_path):
    with pytest.raises(OSError, match="unable to open"):
        ScreeningLog(tmp_path / "absent.sqlite", read_only=True)
    assert not (tmp_path / "absent.sqlite").exists()
    with ScreeningLog(log.path, read_only=True) as reader, pytest.raises(OSError, match="readonly"):
        reader.add_screening(make_views(front="clear"), 1, MODEL_INFO)


def test_checkpoint_by_another_writer_is_not_taken_for_an_overwrite(log):
    log.add_screening(make_views(front="clear"), 1, MODEL_INFO)
    assert log.checkpoint()
    with ScreeningLog(log.path) as other_writer:
        other_writer.add_screening(make_views(front="clear"), 1, MODEL_INFO)
    assert log.add_screening(make_views(front="clear"), 1, MODEL_INFO)[0].number == 3


def test_wal_without_its_main_file_is_not_discarded(tmp_path):
    wal_file = tmp_path / "moved.sqlite-wal"
    wal_file.write_bytes(b"frames")
    with pytest.raises(InputError, match="holds its latest rows"):
        ScreeningLog(tmp_path / "moved.sqlite")
    assert wal_file.read_bytes() == b"frames"


def test_csv_export_has_one_row_per_view_and_escapes_formulas(log):
    log.add_screening(make_views(front="clear", back="UNREADABLE"), BOTH_VIEWS, MODEL_INFO, id="=1+1")
    log.add_screening([], BOTH_VIEWS, MODEL_INFO, id="caf\udce9")
    log.add_outcome("=1+1", False, "@keys")
    rows = list(csv.DictReader("".join(log.iter_csv_chunks()).splitlines()))
    assert [(row["id"], row["verdict"], row["view"], row["missing"], row["note"]) for row in rows] == [
        ("'=1+1", "UNREADABLE", "front", "", "'@keys"),
        ("'=1+1", "UNREADABLE", "back", "", "'@keys"),
        ("caf\\udce9", "INCOMPLETE", "", "front back", ""),
    ]
    assert (rows[0]["model"], rows[0]["threshold"], rows[0]["found"]) == ("m 000000ff", "0.5", "no")


def test_log_is_append_only_and_transactions_are_atomic(log):
    log.add_screening(make_views(front="ALARM"), 1, MODEL_INFO)
    for statement in ("DELETE FROM views", "UPDATE verdicts SET verdict = 'clear'"):
        with pytest.raises(sqlite3.IntegrityError, match="only grows"):
            log.execute_sql(statement)
    with pytest.raises(KeyboardInterrupt), log.transaction():
        log.add_screening(make_views(front="clear"), 1, MODEL_INFO)
        raise KeyboardInterrupt
    assert [screening.verdict for screening in log.iter_screenings()] == ["ALARM"]


def test_incompatible_file_is_rejected_and_not_modified(tmp_path):
    (tmp_path / "text").write_text("text that is long enough to fill a database header. " * 9)
    with ScreeningLog(tmp_path / "newer") as newer_log:
        newer_log.execute_sql("PRAGMA user_version = 99")
    connection = sqlite3.connect(tmp_path / "foreign")
    connection.execute("CREATE TABLE unrelated (x)")
    connection.close()
    for file_name, message in (("text", "not a log"), ("newer", "log format 99"), ("foreign", "another program")):
        original_content = (tmp_path / file_name).read_bytes()
        with pytest.raises(InputError, match=message):
            ScreeningLog(tmp_path / file_name)
        assert (tmp_path / file_name).read_bytes() == original_content
