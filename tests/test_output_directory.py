import json
import os

import pytest

from tests.support import write_files
from tfds_thz import InputError
from tfds_thz.files import atomic
from tfds_thz.files.output import METADATA_DIRECTORY, open_output_directory, prepare_output_file


def read_files(directory):
    """Returns {relative path: text} for the files outside the metadata directory."""
    files = (file for file in directory.rglob("*") if file.is_file() and METADATA_DIRECTORY not in file.parts)
    return {file.relative_to(directory).as_posix(): file.read_text() for file in files}


def write_results(directory, files, command="predict", error=None, **options):
    """Simulates an invocation that writes `files` and then raises `error`, if given."""
    with open_output_directory(directory, command, **options) as output_directory:
        for name, content in files.items():
            output_directory.write(name, content)
        if error:
            raise error


def test_invocation_replaces_previous_results_and_keeps_user_files(tmp_path):
    write_results(tmp_path, {"a.csv": "1", "images/a.png": "1", "outlines/a.png": "1", "edited.csv": "1"})
    user_files = {"notes.txt": "user", "images/user.png": "user", "edited.csv": "user"}
    write_files(tmp_path, user_files)
    write_results(tmp_path, {"a.csv": "2"})
    assert read_files(tmp_path) == {"a.csv": "2", **user_files}
    assert not (tmp_path / "outlines").exists()
    assert not list(tmp_path.rglob("a.png"))


@pytest.mark.parametrize("error", [InputError("invalid"), KeyboardInterrupt()])
def test_failed_invocation_deletes_its_results_and_keeps_the_backup(tmp_path, error):
    write_results(tmp_path, {"a.csv": "1"})
    for directory in (tmp_path, tmp_path, tmp_path / "new"):
        with pytest.raises(type(error)):
            write_results(directory, {"images/a.png": "2"}, error=error)
    assert [entry.name for entry in tmp_path.iterdir()] == [METADATA_DIRECTORY]
    assert read_files(tmp_path) == {}
    assert (tmp_path / METADATA_DIRECTORY / "earlier/a.csv").read_text() == "1"


def test_long_running_invocation_rewrites_its_files_and_keeps_them_when_interrupted(tmp_path):
    write_results(tmp_path, {"old.png": "1"})
    with (
        pytest.raises(KeyboardInterrupt),
        open_output_directory(tmp_path, "predict", long_running=True) as output_directory,
    ):
        output_directory.write("a.csv", "1")
        output_directory.write("a.csv", "2")
        raise KeyboardInterrupt
    assert read_files(tmp_path) == {"a.csv": "2"}
    assert (tmp_path / METADATA_DIRECTORY / "earlier/old.png").exists()
    write_results(tmp_path, {})
    assert read_files(tmp_path) == {}
    assert not list(tmp_path.rglob("old.png"))


def test_resumed_invocation_keeps_previous_results_even_if_it_fails(tmp_path):
    write_results(tmp_path, {"a.csv": "1", "a.png": "1"}, long_running=True)
    with pytest.raises(KeyboardInterrupt):
        write_results(tmp_path, {"a.csv": "2"}, error=KeyboardInterrupt(), names=["a.csv"], resume=True)
    assert read_files(tmp_path) == {"a.csv": "2", "a.png": "1"}


def test_conflict_with_user_file_is_reported_before_any_change(tmp_path):
    write_results(tmp_path, {"a.csv": "1"})
    write_files(tmp_path, {"b.csv": "user"})
    with pytest.raises(InputError, match=r"cannot overwrite .*b\.csv"):
        write_results(tmp_path, {}, names=["a.csv", "b.csv"])
    assert read_files(tmp_path) == {"a.csv": "1", "b.csv": "user"}
    with pytest.raises(InputError, match=r"cannot overwrite .*b\.csv"):
        write_results(tmp_path, {"b.csv": "2"})
    assert read_files(tmp_path) == {"b.csv": "user"}


@pytest.mark.parametrize("input_path", ["out/images/a.png", "out/images", "link"])
def test_previous_result_that_is_an_input_is_kept(tmp_path, input_path):
    directory = tmp_path / "out"
    write_results(directory, {"images/a.png": "1", "a.csv": "1"})
    (tmp_path / "link").symlink_to(directory / "images/a.png")
    with pytest.raises(InputError, match="is an input"):
        write_results(directory, {"images/a.png": "2"}, inputs=[None, tmp_path / input_path])
    assert read_files(directory) == {"images/a.png": "1"}


def test_results_inside_an_input_directory_are_replaced(tmp_path):
    for content in "12":
        write_results(tmp_path, {"a.csv": content}, inputs=[tmp_path, tmp_path.parent])
    assert read_files(tmp_path) == {"a.csv": "2"}


def test_results_of_another_command_are_never_deleted(tmp_path):
    predict_results = {"detections.json": "1", "verdicts.csv": "1"}
    write_results(tmp_path, predict_results)
    with pytest.raises(InputError, match="holds the results of predict"):
        write_results(tmp_path, {}, "evaluate")
    write_results(tmp_path, {"metrics.json": "2"}, "evaluate", inputs=[tmp_path / "detections.json"])
    assert read_files(tmp_path) == {**predict_results, "metrics.json": "2"}


def test_results_without_a_manifest_are_rejected_and_unchanged(tmp_path):
    files = {"verdicts.csv": "image_id,file,verdict,detail\na,a.png,clear,\n", "outlines/a.png": "an image"}
    with pytest.raises(InputError, match=r"cannot overwrite .*verdicts\.csv"):
        write_results(write_files(tmp_path, files), {}, names=["verdicts.csv"])
    assert read_files(tmp_path) == files
    assert not (tmp_path / METADATA_DIRECTORY).exists()


@pytest.fixture
def locked_names(monkeypatch):
    """Simulates Windows: `os.replace` fails for a file name in the list, and each failure removes one entry."""
    names = []
    real_replace = os.replace

    def replace_unless_locked(source, target):
        for name in {source.name, target.name} & set(names):
            names.remove(name)
            raise PermissionError(13, "Access is denied")
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_locked)
    monkeypatch.setattr(atomic, "_RETRY_DELAYS_S", (0, 0, 0))
    return names


def test_atomic_write_retries_while_the_file_is_locked(tmp_path, locked_names):
    locked_names += ["a.csv"] * 3
    atomic.write_atomic(tmp_path / "a.csv", "1")
    locked_names += ["a.csv"] * 4
    with pytest.raises(PermissionError, match=r"close it there: .*a\.csv'"):
        atomic.write_atomic(tmp_path / "a.csv", "2")
    assert read_files(tmp_path) == {"a.csv": "1"}


def test_partially_failed_backup_loses_no_results(tmp_path, locked_names):
    write_results(tmp_path, {"a.csv": "1", "tables/b.csv": "1"})
    locked_names += ["b.csv"] * 4
    for expected_error in (PermissionError, InputError):
        with pytest.raises(expected_error):
            write_results(tmp_path, {}, error=InputError("invalid"))
    assert [file.read_text() for file in (tmp_path / METADATA_DIRECTORY / "earlier").rglob("*.csv")] == ["1", "1"]


def test_concurrent_invocations_cannot_share_a_directory(tmp_path):
    with open_output_directory(tmp_path, "predict") as output_directory:
        output_directory.write("a.csv", "1")
        with pytest.raises(InputError, match="is locked by a running command"):
            write_results(tmp_path, {})
    assert read_files(tmp_path) == {"a.csv": "1"}


def test_manifest_entries_outside_the_directory_are_ignored(tmp_path):
    directory = tmp_path / "out"
    write_results(directory, {"a.csv": "1"})
    write_files(tmp_path, {"user.csv": "1"})
    manifest_path = directory / METADATA_DIRECTORY / "written.jsonl"
    entry = json.loads(manifest_path.read_text())
    names = ("../user.csv", str(tmp_path / "user.csv"), "a.csv")
    manifest_path.write_text("".join(json.dumps(entry | {"file": name}) + "\n" for name in names) + '{"truncated')
    write_results(directory, {})
    assert read_files(tmp_path) == {"user.csv": "1"}


def test_output_file_overwrites_only_a_result_of_the_same_kind(tmp_path):
    ground_truth = '{"info": {}, "images": [], "annotations": [], "categories": []}\n'
    for _ in range(2):
        prepare_output_file(tmp_path / "gt.json", "coco")(ground_truth)
    write_files(tmp_path, {"scan.png": "user"})
    for name, kind, inputs in (("scan.png", "coco", []), ("gt.json", "export", []), ("gt.json", "coco", ["gt.json"])):
        with pytest.raises(InputError, match=name):
            prepare_output_file(tmp_path / name, kind, [tmp_path / input_name for input_name in inputs])
    assert read_files(tmp_path) == {"gt.json": ground_truth, "scan.png": "user"}
