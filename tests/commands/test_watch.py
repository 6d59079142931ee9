"""`predict --watch`. All but one test drive a `Watcher` without its threads, with a fake model and a fake clock."""

import itertools
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.commands.test_predict import encode_image, read_verdicts
from tests.commands.watch_harness import SCAN_HW, FakeModel, encode_npy, make_pixels
from tests.support import write_files
from thz_jax import InputError, predict
from thz_jax.metrics.operating_point import Calibration
from thz_jax.quality import drift_monitor
from thz_jax.screening import repeats
from thz_jax.screening.options import PredictOptions
from thz_jax.screening.watch import directory_poller, exporters, file_tracker, pairing
from thz_jax.screening.watch import log as watch_log
from thz_jax.screening.watch.directory_poller import DirectoryPoller, FileStat, get_file_stat
from thz_jax.screening.watch.watcher import Watcher

WATCH_DIRECTORY_ERROR = "contains the log of a --watch run"
THREAT_PNG = encode_image(make_pixels("threat"))


def test_each_file_is_processed_once_across_a_restart_with_another_model(harness, capsys):
    with harness.open_watch():
        harness.write_scan("a.png", THREAT_PNG)
        assert harness.read_verdicts() == ["ALARM"]
        harness.write_scan("b.png")
        (harness.input_directory / "b.png").chmod(0o600)
        harness.advance_clock(1)
    assert len(capsys.readouterr().out.splitlines()) == 2

    (harness.input_directory / "c.png").write_bytes(harness.make_png())
    with harness.open_watch(FakeModel("next")):
        harness.advance_clock(1)
        harness.write_scan("a.png")
    assert harness.read_rows("image_id", "verdict", "model") == [
        ("a", "ALARM", "fake 00000000"),
        ("b", "clear", "fake 00000000"),
        ("c", "clear", "next 00000000"),
        ("./a.png", "clear", "next 00000000"),
    ]
    scores = [(detection["image_id"], detection["score"]) for detection in harness.read_detections()]
    assert scores == [("a", 0.9), ("b", 0.1), ("c", 0.1), ("./a.png", 0.1)]
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert harness.failure_count == 0


def test_partially_written_file_keeps_its_person_incomplete(harness, capsys):
    with harness.open_watch(people="one", views=1):
        harness.write_scan("back.png", THREAT_PNG[:300], wait_s=0.1)
        harness.write_scan("front.png", wait_s=3)
        assert harness.read_verdicts() == ["clear"]
        assert capsys.readouterr().out.endswith("INCOMPLETE\n")
        harness.write_scan("back.png", THREAT_PNG)
    assert harness.read_verdicts() == ["clear", "ALARM"]
    assert harness.read_people() == [(2, "ALARM")]


def test_corrupt_file_is_unreadable_after_the_timeout_and_keeps_its_row(harness):
    with harness.open_watch():
        harness.write_scan("a.png", harness.make_png()[:300], wait_s=5.5)
    assert harness.read_verdicts() == ["UNREADABLE"]
    assert harness.failure_count == 1
    with harness.open_watch():
        harness.write_scan("a.png")
    assert harness.read_verdicts() == ["UNREADABLE", "clear"]
    assert harness.failure_count == 0


def test_person_is_incomplete_until_the_last_view(harness, capsys):
    with harness.open_watch(people="names"):
        harness.write_scan("eve_front_01.png")
        harness.write_scan("cy/front.png", wait_s=30)
    assert harness.read_people() == [(1, "INCOMPLETE")] * 2
    assert harness.failure_count == 2
    with harness.open_watch(people="names"):
        harness.write_scan("eve_back_01.png", THREAT_PNG)
        harness.write_scan("cy/back.png")
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("person")] == [
        "person in/eve_01 (1 view, lacks back): INCOMPLETE",
        "person in/cy (1 view, lacks back): INCOMPLETE",
        "person in/eve_01 (2 views): ALARM",
        "person in/cy (2 views): clear",
    ]
    assert harness.failure_count == 0


@pytest.mark.parametrize("content", [THREAT_PNG, encode_npy(make_pixels("threat"))], ids=["png", "npy"])
@pytest.mark.parametrize("is_replaced", [True, False], ids=["replaced", "moved"])
def test_completely_read_file_gets_its_verdict_after_it_disappears(harness, content, is_replaced):
    with harness.open_watch():
        for wait_s in (1.5, 0.1):  # the first file becomes ready, and the second is seen by only one poll
            harness.write_scan("a", content, wait_s, run_inference=False)
            (harness.input_directory / "a").rename(f"archived {harness.now_s}")
            harness.write_scan("a" if is_replaced else "b", run_inference=False)
        harness.advance_clock(0.1)
    assert sorted(harness.read_verdicts()) == ["ALARM", "ALARM", "clear", "clear"]


def test_detected_file_that_was_never_completely_read_is_unreadable(harness, monkeypatch):
    with harness.open_watch():
        harness.write_scan("replaced.png", THREAT_PNG[:300])
        harness.write_scan("replaced.png")
        harness.write_scan("deleted.png", THREAT_PNG[:300])
        monkeypatch.setattr(file_tracker, "_MAX_BUFFERED_BYTES", 0)
        harness.write_scan("not buffered.png", THREAT_PNG)
        for name in ("deleted.png", "not buffered.png"):
            (harness.input_directory / name).unlink()
        harness.advance_clock(0.5)
    rows = harness.read_rows("image_id", "verdict", "detail")
    assert rows.pop(1) == ("./replaced.png", "clear", "")
    assert {row[0] for row in rows} == {"replaced", "deleted", "not buffered"}
    assert {row[1:] for row in rows} == {("UNREADABLE", "the file was replaced or moved before it was completely read")}


@pytest.mark.parametrize("temporary_name", ["a.png.part", "tmp1234"])
def test_file_that_is_renamed_after_writing_gets_one_row(harness, temporary_name):
    with harness.open_watch():
        harness.write_scan(temporary_name, THREAT_PNG[:300])
        harness.write_scan(temporary_name, THREAT_PNG, wait_s=0)
        (harness.input_directory / temporary_name).rename(harness.input_directory / "a.png")
        harness.advance_clock(6)
    assert harness.read_rows("image_id", "verdict") == [("a", "ALARM")]


def test_shutdown_processes_only_the_buffered_files_that_were_deleted(harness):
    with harness.open_watch():
        for name, wait_s in (("a.png", 0.5), ("kept.png", 0.5), ("b.png", 0.1)):
            harness.write_scan(name, THREAT_PNG, wait_s, run_inference=False)
        for name in ("a.png", "b.png"):
            (harness.input_directory / name).unlink()
    assert harness.read_rows("image_id") == [("a",), ("b",)]
    with harness.open_watch():
        harness.advance_clock(0.5)
    assert harness.read_rows("image_id") == [("a",), ("b",), ("kept",)]


def test_reused_file_names_get_separate_rows_images_and_screenings(harness):
    with harness.open_watch(people="names"):
        for front_kind, back_kind in (("unsuitable", "clean"), ("clean", "clean"), ("clean", "threat")):
            harness.write_scan("front.png", harness.make_png(front_kind))
            harness.write_scan("back.png", harness.make_png(back_kind))
    assert harness.read_verdicts() == ["UNSUITABLE", "clear", "clear", "clear", "clear", "ALARM"]
    assert harness.read_people() == [(2, "UNSUITABLE"), (2, "clear"), (2, "ALARM")]
    assert harness.read_rows("screening") == [(number,) for number in "112233"]
    assert harness.read_rows("time")[0] == ("2001-09-09T01:46:40.200+00:00",)
    image_paths = [harness.output_directory / path for (path,) in harness.read_rows("picture")]
    assert sorted(image_paths) == sorted(harness.output_directory.glob("outlines/*"))
    assert len(set(image_paths)) == 6
    assert [len(Image.open(path).getcolors(999)) > 2 for path in image_paths] == [True, *[False] * 4, True]


@pytest.mark.parametrize(
    ("views_and_gaps_s", "expected_view_counts"),
    [
        ([("front", 60), ("back", 1)], [1, 1]),  # two people who each lost a view
        ([("front", 4), ("back", 4), ("back", 4), ("front", 4), ("back", 4)], [2, 1, 2]),
        ([("front", 1), ("back", 4), ("back", 1), ("front", 4)], [2, 2]),  # simultaneous views, in any order
    ],
)
def test_lost_view_does_not_merge_people_under_reused_names(harness, views_and_gaps_s, expected_view_counts):
    with harness.open_watch(people="names"):
        for view, gap_s in views_and_gaps_s:
            harness.write_scan(f"{view}.png")
            harness.now_s += gap_s
    assert harness.read_people() == [(count, "clear" if count == 2 else "INCOMPLETE") for count in expected_view_counts]


def test_reused_name_waits_for_a_pending_view_of_the_previous_person(harness):
    pixels_with_constant_edge = np.pad(make_pixels("clean"), ((0, 0), (0, 1)))  # pending until the timeout
    with harness.open_watch(people="names"):
        harness.write_scan("front.png")
        harness.write_scan("back.png", encode_npy(pixels_with_constant_edge), wait_s=3)
        harness.write_scan("front.png", wait_s=3)
        harness.write_scan("back.png", THREAT_PNG)
    assert harness.read_people() == [(2, "clear"), (2, "ALARM")]


@pytest.mark.parametrize("stat_changes", [True, False])
def test_replacement_with_the_same_size_and_mtime_is_processed(harness, monkeypatch, stat_changes):
    if stat_changes:  # the ctime alone must reveal it, without a re-read
        monkeypatch.setattr(file_tracker, "_RECENT_FILE_COUNT", 0)
    else:
        for module in (directory_poller, file_tracker):
            monkeypatch.setattr(module, "get_file_stat", lambda path: FileStat(1, 2, 3, 4))
    file = harness.input_directory / "a.npy"
    with harness.open_watch():
        harness.write_scan("a.npy", encode_npy(make_pixels("clean")), wait_s=1.5)
        original_stat = file.stat()
        while file.stat().st_ctime_ns == original_stat.st_ctime_ns:
            file.write_bytes(encode_npy(make_pixels("threat")))
            os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        harness.advance_clock(1.5)
    assert harness.read_verdicts() == ["clear", "ALARM"]


@pytest.mark.parametrize(
    "write_slices", [(np.s_[:28], np.s_[28:]), (np.s_[:, 8:], np.s_[:, :8])], ids=["by rows", "by columns"]
)
def test_memory_mapped_array_is_processed_when_it_is_filled(harness, write_slices):
    threat_pixels = make_pixels("threat")
    with harness.open_watch():
        array = np.lib.format.open_memmap(harness.input_directory / "a.npy", "w+", np.uint8, SCAN_HW)
        for write_slice in write_slices:
            harness.advance_clock(3)
            array[write_slice] = threat_pixels[write_slice]
        harness.advance_clock(1.5)
        assert harness.read_verdicts() == ["ALARM"]
        for rows in np.split(np.arange(SCAN_HW[0]), 4):  # the next scan overwrites it without a pause
            array[rows] = make_pixels("clean", seed=1)[rows]
            harness.advance_clock(0.1)
        harness.advance_clock(1.5)
        assert harness.read_verdicts() == ["ALARM", "clear"]
        for rows in np.split(np.arange(SCAN_HW[0]), 2):  # the third pauses halfway
            array[rows] = threat_pixels[rows]
            harness.advance_clock(0.6)
        harness.advance_clock(1)
    assert harness.read_verdicts() == ["ALARM", "clear", "UNSUITABLE", "ALARM"]


def test_watch_survives_a_missing_directory_and_symlink_loops(harness, capsys):
    with harness.open_watch():
        harness.write_scan("a.png")
        harness.input_directory.rename("moved")
        harness.advance_clock(1)
        harness.watcher.exporter.rebuild_detections()
        Path("moved").rename(harness.input_directory)
        for name, target in (("loop", "loop"), ("parent", ".")):
            (harness.input_directory / name).symlink_to(target)
        harness.write_scan("b.png", THREAT_PNG, wait_s=5.5)
        (harness.input_directory / "b.png").unlink()
        harness.write_scan("b.png/c.png", THREAT_PNG)
    assert harness.read_rows("image_id", "verdict") == [
        ("a", "clear"),
        ("b", "ALARM"),
        ("loop", "UNREADABLE"),
        ("c", "ALARM"),
    ]
    assert capsys.readouterr().err.count("warning: cannot list the directory in:") == 1


def test_verdicts_file_is_restored_after_it_was_locked_truncated_or_edited(harness, monkeypatch, capsys):
    real_open = Path.open

    def open_unless_locked(path, mode="r", *args, **kwargs):
        if path.name == "verdicts.csv" and mode == "ab":
            raise PermissionError(13, "Permission denied")
        return real_open(path, mode, *args, **kwargs)

    with harness.open_watch():
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", open_unless_locked)
            harness.write_scan("a.png", THREAT_PNG)
            harness.write_scan("b.png")
        captured = capsys.readouterr()
        assert harness.read_verdicts() == []
        assert "a.png: ALARM" in captured.out
        assert captured.err.count("warning: verdicts.csv") == 1
    assert harness.read_verdicts() == ["ALARM", "clear"]

    verdicts_path = harness.output_directory / "verdicts.csv"
    expected_content = verdicts_path.read_bytes()
    truncated_content = expected_content[:-30]
    edited_content = expected_content.replace(b"ALARM", b"a belt")
    for content in (truncated_content, edited_content):
        verdicts_path.write_bytes(content)
        with harness.open_watch():
            assert verdicts_path.read_bytes() == expected_content
    assert [file.read_bytes() for file in harness.output_directory.glob("verdicts.edited*")] == [edited_content]


def test_people_and_detections_are_exported_while_the_watch_runs(harness, monkeypatch):
    monkeypatch.setattr(watch_log, "_PAGE_SIZE", 2)
    monkeypatch.setattr(exporters, "BACKOFF_FACTOR", 0)
    with harness.open_watch(people="names"):
        for name in ("a_front", "b_front", "c_front", "a_back"):
            harness.write_scan(name)
            harness.watcher.exporter.rebuild_people()
            harness.watcher.exporter.rebuild_detections()
        assert harness.read_people() == [(2, "clear"), (1, "INCOMPLETE"), (1, "INCOMPLETE")]
        assert len(harness.read_detections()) == 4
    detections_path = harness.output_directory / "detections.json"
    stat_before_restart = get_file_stat(detections_path)
    with harness.open_watch():
        pass
    assert get_file_stat(detections_path) == stat_before_restart, "a restart must not rewrite a current file"


def test_drift_warning_is_logged_once(harness, monkeypatch, capsys):
    monkeypatch.setattr(drift_monitor, "DRIFT_WINDOW_SIZE", 2)
    monkeypatch.setitem(FakeModel.card.calibration, "fast", Calibration(clean_scans=60, alarm_scores=(0.3,) * 60))
    with harness.open_watch():
        for name in "abc":
            harness.write_scan(name)
    assert capsys.readouterr().err.count("warning: Recent scans without an alarm score far lower") == 1


def test_poll_checks_a_bounded_number_of_old_files(tmp_path, monkeypatch):
    def record_stat_call(path):
        checked_paths.append(path)
        return get_file_stat(path)

    checked_paths = []
    write_files(tmp_path, {f"{number % 2}/{number}.png": "" for number in range(40)})
    poller = DirectoryPoller([tmp_path], is_ignored=lambda _: False)
    assert len(poller.poll_changes(0)) == 40
    monkeypatch.setattr(directory_poller, "_POLL_BATCH_SIZE", 6)
    monkeypatch.setattr(directory_poller, "get_file_stat", record_stat_call)
    write_files(tmp_path, {"1/39.png": "changed", "1/new.png": ""})
    changed_names = [path.name for now_s in range(1, 8) for path in poller.poll_changes(now_s)]
    assert sorted(changed_names) == ["39.png", "new.png"]
    assert len(checked_paths) <= 7 * (6 + 2) + 1


def test_sql_cost_of_a_scan_is_independent_of_the_log_length(harness, monkeypatch):
    monkeypatch.setattr(repeats, "RECENT_SCREENING_COUNT", 1)
    monkeypatch.setattr(pairing, "HISTORY_LENGTH", 2)
    instruction_counter = itertools.count()
    instruction_counts = []
    with harness.open_watch(people="names"):
        # SQLite calls the handler for each of its instructions, and continues if it returns False.
        harness.log._connection.set_progress_handler(lambda: next(instruction_counter) < 0, 1)
        for _ in range(12):
            start_count = next(instruction_counter)
            for view in ("front", "back"):
                harness.write_scan(f"{view}.png", wait_s=0.3)
            instruction_counts.append(next(instruction_counter) - start_count)
    assert len(set(instruction_counts[3:])) == 1


def test_failed_invocation_preserves_the_log_and_previous_results(harness):
    def read_result_files():
        return {file: file.read_bytes() for file in harness.output_directory.glob("[!.]*.*")}

    with harness.open_watch():
        harness.write_scan("a.png", THREAT_PNG)
    expected_files = read_result_files()
    assert len(expected_files) == 4
    for flags, message in ((["--watch", "--model=mistyped"], "does not exist"), ([], WATCH_DIRECTORY_ERROR)):
        with pytest.raises(InputError, match=message):
            predict.main([f"--out={harness.output_directory}", *flags, str(harness.input_directory)])
    assert read_result_files() == expected_files

    with PredictOptions([harness.input_directory], Path("batch")).open_output_directory() as output_directory:
        output_directory.write("verdicts.csv", "previous")
    with pytest.raises(InputError, match="does not exist"):
        predict.main(["--out=batch", "--watch", "--model=mistyped", str(harness.input_directory)])
    assert Path("batch/.thz/earlier/verdicts.csv").read_text() == "previous"


def test_watch_json_is_migrated_to_the_log(harness):
    harness.output_directory = Path("found")  # the directory in the archive
    harness.now_s = time.time() + 3600  # after the stored scans
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/watch_1.zip")
    state_path = harness.output_directory / "watch.json"
    state = json.loads(state_path.read_text())
    state["stamps"] = {os.path.abspath(f"in/{Path(path).name}"): stat for path, stat in state["stamps"].items()}
    state_path.write_text(json.dumps(state))
    for path, (size, modified_ns) in state["stamps"].items():
        Path(path).write_bytes(bytes(size))
        os.utime(path, ns=(0, modified_ns))
    columns = ("image_id", "file", "verdict", "detail")
    original_rows = harness.read_rows(*columns)
    original_detections = harness.read_detections()
    with pytest.raises(InputError, match=WATCH_DIRECTORY_ERROR):
        predict.main(["--out=found", "in"])

    for _ in range(2):
        with harness.open_watch(people="names"):
            harness.advance_clock(6)
            if len(harness.read_verdicts()) == len(original_rows):
                harness.write_scan("bob_back.png")
    assert harness.read_rows(*columns) == [*original_rows, ("bob_back", "in/bob_back.png", "clear", "")]
    assert harness.read_detections()[:-1] == original_detections
    assert harness.read_people() == [(2, "ALARM"), (2, "clear"), (1, "UNREADABLE")]
    assert harness.read_rows("picture")[0] == ("outlines/ann_back.png",)
    assert harness.read_rows("model")[0][0].startswith("tiny ")
    assert not list(harness.output_directory.glob("*edited*"))
    assert (harness.output_directory / ".thz/watch.json").exists()


def test_command_reads_files_during_inference(run, examples, tmp_path, monkeypatch):
    """Uses the real threads and model. The file is replaced twice while its first version is being processed."""
    contents = [examples[index].path.read_bytes() for index in (0, 1, 0)]
    input_directory = write_files(tmp_path / "in", {"a.png": contents[0]})
    output_directory = tmp_path / "out"
    real_record_result = Watcher._record_result

    def replace_scan_and_wait_until_queued(watcher, content):
        queue_length = len(watcher.tracker.ready)
        deadline_s = time.monotonic() + 60
        (tmp_path / "next").write_bytes(content)
        (tmp_path / "next").replace(input_directory / "a.png")
        while len(watcher.tracker.ready) == queue_length and time.monotonic() < deadline_s:
            time.sleep(0.02)

    def record_result_slowly(watcher, file, result):
        if not read_verdicts(output_directory):
            for content in contents[1:]:
                replace_scan_and_wait_until_queued(watcher, content)
        real_record_result(watcher, file, result)
        if len(read_verdicts(output_directory)) == 3 or len(watcher.tracker.ready) == 1:
            monkeypatch.setattr(Watcher, "_record_result", real_record_result)
            raise KeyboardInterrupt

    monkeypatch.setattr(Watcher, "_record_result", record_result_slowly)
    assert predict.main([f"--model={run}", f"--out={output_directory}", "--watch", str(input_directory)]) == 0
    assert read_verdicts(output_directory) == ["ALARM", "clear", "ALARM"]
    detections = json.loads((output_directory / "detections.json").read_text())
    scores = [detection["score"] for detection in detections if detection["image_id"] == "a"]
    assert scores == pytest.approx(examples[0].scores, abs=1e-5)


def test_same_scan_in_two_formats_counts_as_one_view(harness):
    with harness.open_watch(people="folders"):
        harness.write_scan("eve/1.png", encode_image(make_pixels("clean")))
        harness.write_scan("eve/1.npy", encode_npy(make_pixels("clean")), wait_s=2)
    assert harness.read_people() == [(2, "INCOMPLETE")]
