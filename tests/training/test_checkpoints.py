import errno
import os

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tfds_thz import InputError
from tfds_thz.files.atomic import write_atomic
from thz_jax.training.checkpoints import CheckpointStore
from thz_jax.training.loop_state import HistoryRow, LoopState

TEMPLATE = {"a": {"layer1.0": np.zeros(5000)}, "b": (0,)}
STORED_NAMES = ["000002", "000003"]


@pytest.fixture
def store(tmp_path):
    """A store after three saves."""
    store = CheckpointStore(tmp_path)
    for number in (1, 2, 3):
        noise = np.random.default_rng(number).normal(size=5000)
        store.save({"a": {"layer1.0": noise}, "b": (np.int32(number),)}, {"number": number})
    return store


def list_names(store):
    return sorted(path.name for path in store.directory.iterdir())


def find_largest_file(directory):
    return max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_bit_in_largest_file(directory):
    largest_file = find_largest_file(directory)
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(content)


def raise_disk_full(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_restore_returns_latest_checkpoint(store):
    tree, record = store.restore(TEMPLATE)
    assert (tree["b"], record) == ((3,), {"number": 3})
    assert list_names(store) == STORED_NAMES


def test_corrupt_checkpoint_falls_back_to_previous(store, capsys):
    flip_bit_in_largest_file(store.directory / "000003")
    assert store.restore(TEMPLATE)[1] == {"number": 2}
    assert "000003 is corrupt" in capsys.readouterr().err
    flip_bit_in_largest_file(store.directory / "000002")
    with pytest.raises(InputError, match="every checkpoint"):
        store.restore(TEMPLATE)


@pytest.mark.parametrize("replacement", [None, b"", b"{"], ids=["missing", "empty", "truncated"])
@pytest.mark.parametrize("name", ["largest", "record/metadata", "arrays/manifest.ocdbt"])
def test_checkpoint_with_incomplete_file_is_quarantined(store, name, replacement):
    directory = store.directory / "000003"
    path = find_largest_file(directory) if name == "largest" else directory / name
    path.unlink()
    if replacement is not None:
        path.write_bytes(replacement)
    assert store.restore(TEMPLATE)[1] == {"number": 2}
    assert list_names(store) == ["000002", "damaged-000003"]


@pytest.mark.parametrize(
    ("tree", "difference"),
    [
        ({"a": {"layer2": np.zeros(5000)}, "b": (0,)}, r"a\|layer1.0: absent in the checkpoint, \(5000,\) now"),
        ({**TEMPLATE, "c": np.ones(2)}, r"c: \(2,\) in the checkpoint, absent now"),
        ({"a": {"layer1.0": np.zeros(3)}, "b": (0,)}, r"a\|layer1.0: \(3,\) in the checkpoint, \(5000,\) now"),
    ],
    ids=["renamed", "extra", "reshaped"],
)
def test_different_parameter_tree_is_reported_and_not_quarantined(store, tree, difference):
    store.save(tree, {"number": 4})
    with pytest.raises(InputError, match=f"(?s)000004 is intact, but its parameter tree differs.*{difference}"):
        store.restore(TEMPLATE)
    assert list_names(store) == ["000003", "000004"]


def make_unreadable(path):
    """Replaces a file with a symlink to itself, which even root cannot open. Returns a function that reverts that."""
    content = path.read_bytes()
    path.unlink()
    path.symlink_to(path)

    def restore_file():
        path.unlink()
        path.write_bytes(content)

    return restore_file


@pytest.mark.parametrize("name", ["largest", "record/metadata", "arrays/_METADATA"])
def test_read_error_is_reported_and_not_quarantined(store, name):
    directory = store.directory / "000003"
    restore_file = make_unreadable(find_largest_file(directory) if name == "largest" else directory / name)
    with pytest.raises(InputError, match=f"cannot read the checkpoint .*000003: {os.strerror(errno.ELOOP)}"):
        store.restore(TEMPLATE)
    assert list_names(store) == STORED_NAMES
    restore_file()
    assert store.restore(TEMPLATE)[1] == {"number": 3}


def test_transient_read_error_is_not_quarantined(store, monkeypatch):
    """The error has passed when the files are probed. TensorStore states its cause, and Orbax does not."""
    directory = store.directory / "000003"
    restore_file = make_unreadable(directory / "record/metadata")
    monkeypatch.setattr("thz_jax.training.checkpoints._probe_files", lambda directory: restore_file())
    assert store.restore(TEMPLATE)[1] == {"number": 3}

    make_unreadable(directory / "arrays/manifest.ocdbt")
    monkeypatch.setattr("thz_jax.training.checkpoints._probe_files", lambda directory: "")
    with pytest.raises(InputError, match="cannot read the checkpoint"):
        store.restore(TEMPLATE)
    assert list_names(store) == STORED_NAMES


def test_full_disk_keeps_previous_checkpoint(store, monkeypatch):
    monkeypatch.setattr(ocp.JsonCheckpointHandler, "async_save", raise_disk_full)
    with pytest.raises(InputError, match="the disk is full"):
        store.save({"a": {"layer1.0": np.ones(3)}, "b": (np.int32(4),)}, {"number": 4})
    assert store.restore(TEMPLATE)[1] == {"number": 3}


def test_full_disk_keeps_previous_result_file(tmp_path, monkeypatch):
    write_atomic(tmp_path / "metrics.json", "old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*metrics\.json"):
        write_atomic(tmp_path / "metrics.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_loop_state_round_trips_through_its_stored_keys():
    row = HistoryRow(step=1, round=0, epoch=0.5, loss=2.0, loss_terms={"box": 2.0}, learning_rate=0.1)
    loop_state = LoopState(scan_indices=[0, 1], inherited_fingerprints=["abc"], history=[row])
    record = loop_state.model_dump(mode="json")
    assert (record["scans"], record["seen_before"], record["knows_carriers"]) == ([0, 1], ["abc"], True)
    assert record["history"][0]["parts"] == {"box": 2.0}
    assert LoopState.from_record(record) == loop_state
