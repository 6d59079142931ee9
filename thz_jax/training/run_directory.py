"""The run directory: its files, its lock, and the checks that a resumed run matches its config and data."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
from flax.traverse_util import flatten_dict

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import parse_json, write_json
from tfds_thz.files.csv_io import write_csv
from tfds_thz.files.remote import require_local_path
from thz_jax.data.dataset import Dataset
from thz_jax.devices import distributed
from thz_jax.inference.model_file import MODEL_FILE
from thz_jax.migrations.run import PINNED_RULE_FIELDS, RUN_FORMAT_VERSION, upgrade_run_metadata
from thz_jax.training.checkpoints import CheckpointStore
from thz_jax.training.initialization import inherit_model_settings
from thz_jax.training.loop_state import HistoryRow
from thz_jax.training.remote_sync import RemoteSync
from thz_jax.training.settings import Settings, read_settings, write_settings
from thz_jax.training.starting_model import read_trainable_network

_RECORDED_PACKAGES = ("thz-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorflow-datasets", "numpy")
_RESULT_NEUTRAL_FIELDS = (
    "data.source",
    "data.people",
    "data.cache_mb",
    "data.workers",
    "train.checkpoint_minutes",
    "train.profile_steps",
    "eval.splits",
    "eval.max_pfa",
)
"""Fields that may change when a run resumes. The data may move, because its fingerprint is checked instead."""


def get_training_fields(settings: Settings) -> dict[str, Any]:
    """Returns `get_result_affecting_fields` without `train.interpolation`, which applies only after training."""
    fields = get_result_affecting_fields(settings)
    del fields["train.interpolation"]
    return fields


def get_result_affecting_fields(settings: Settings) -> dict[str, Any]:
    """Returns the config values that a run's weights depend on, by dotted field name."""
    fields = flatten_dict(settings.model_dump(mode="json"), sep=".")
    return {field: value for field, value in fields.items() if field not in _RESULT_NEUTRAL_FIELDS}


class RunDirectory:
    """The files of one run.

    Args:
      path: a local directory.
      remote_sync: set if `path` is the local copy of a run in remote storage.

    Attributes:
      teacher_file: the copy of `train.teacher` with which the run resumes.
      starting_model_file: the copy of `train.init_from` with which the tuned weights are compared.
      latest: the checkpoints from which training resumes.
      best: the inference variables that `train.keep` selected.
    """

    def __init__(self, path: Path, remote_sync: RemoteSync | None = None) -> None:
        require_local_path(path)
        self.path = path
        self.config_file = path / "config.json"
        self.model_file = path / MODEL_FILE
        self.teacher_file = path / "teacher.safetensors"
        self.starting_model_file = path / "start.safetensors"
        self.latest = CheckpointStore(path / "checkpoints" / "latest")
        self.best = CheckpointStore(path / "checkpoints" / "best")
        self._metadata_file = path / "run.json"
        self._remote_sync = remote_sync
        self._inherited_settings: Settings | None = None

    @contextlib.contextmanager
    def open_locked(self, settings: Settings, dataset: Dataset) -> Iterator[Self]:
        """Locks the directory, and creates the run or checks that the existing one matches `settings` and `dataset`.

        The operating system releases the lock if the process is killed.
        """
        lock = filelock.FileLock(self.path / ".lock")
        settings = self.inherit_settings(settings)

        def lock_and_initialize() -> None:
            self.check_settings(settings)
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise InputError(f"another process is training in {self.path}") from None
            self._write_metadata(dataset)
            write_settings(self.config_file, settings)

        self._check_primary_has_latest_checkpoint()
        try:
            distributed.run_on_primary(lock_and_initialize)
            yield self
        finally:
            lock.release()

    def _check_primary_has_latest_checkpoint(self) -> None:
        """Raises if another host has a newer checkpoint. After a restart, process 0 may run on a different host."""
        local_index = 0 if self._remote_sync else self.latest.latest_index
        indices_and_hosts = distributed.all_gather_object((local_index, platform.node()))
        primary_index, primary_host = indices_and_hosts[0]
        latest_index, latest_host = max(indices_and_hosts)
        if latest_index > primary_index:
            primary_contents = "an older copy" if primary_index else "no checkpoint of it"
            raise InputError(
                f"the run {self.path} is on {latest_host}, but process 0 is on {primary_host}, which has "
                f"{primary_contents}. Copy the directory to {primary_host}, or to a bucket that you pass as --workdir."
            )

    def sync_to_remote(self) -> None:
        """Uploads the changed files if the run is in remote storage."""
        if self._remote_sync:
            self._remote_sync.try_upload()

    def replace_local_paths(self, text: str) -> str:
        """Replaces the local copy's path in a message with the remote path, if the run is in remote storage."""
        return self._remote_sync.replace_local_paths(text) if self._remote_sync else text

    def inherit_settings(self, settings: Settings, is_finished: bool = False) -> Settings:
        """Returns `settings` with the inherited fields: a resumed run's rules, and the architecture of `init_from`.

        `open_locked` and `Trainer` call this method themselves. Call it only to get the effective settings earlier.

        Args:
          settings: the resolved config.
          is_finished: keep the stored rules even if the checkpoints were deleted. Otherwise a run without checkpoints
            restarts with the current defaults.
        """
        if settings is not self._inherited_settings:
            fields = distributed.run_on_primary(lambda: self._merge_stored_settings(settings, is_finished).model_dump())
            self._inherited_settings = Settings.model_validate(fields)
        return self._inherited_settings

    def _merge_stored_settings(self, settings: Settings, is_finished: bool) -> Settings:
        has_trained = is_finished or self.latest.has_checkpoint
        stored_settings = read_settings(self.config_file) if has_trained and self._contains_run() else None
        if stored_settings:
            settings = settings.with_overrides(**stored_settings.model_dump(include=PINNED_RULE_FIELDS))
        if settings.train.init_from:
            if stored_settings:
                source_model = stored_settings.model
            else:
                source_card, _ = read_trainable_network(settings.train.init_from)
                source_model = source_card.model
            settings = inherit_model_settings(source_model, settings)
        return settings

    def _read_metadata(self) -> dict[str, Any]:
        try:
            return upgrade_run_metadata(dict(parse_json(self._metadata_file.read_bytes())))
        except (ValueError, TypeError):
            raise InputError(f"{self._metadata_file} is corrupt: expected a JSON object") from None

    def _contains_run(self) -> bool:
        """Returns True if `run.json` exists. Raises `InputError` if a newer release wrote it."""
        if not self._metadata_file.exists():
            return False
        version = self._read_metadata()["format_version"]
        if version > RUN_FORMAT_VERSION:
            raise InputError(
                f"{self.path} has run format {version}, but this thz-jax supports up to {RUN_FORMAT_VERSION}. "
                "Upgrade thz-jax."
            )
        return True

    def check_settings(self, settings: Settings) -> None:
        """Raises `InputError` if the directory contains unrelated files, or checkpoints of a different config."""
        if not self._contains_run():
            if any(not entry.name.startswith(".") for entry in self.path.glob("*")):
                raise InputError(
                    f"{self.path} holds other files and is not a run directory. Use an empty or new --workdir."
                )
            return
        if not self.latest.has_checkpoint:
            return
        stored = get_training_fields(read_settings(self.config_file))
        current = get_training_fields(settings)
        differences = "".join(
            f"\n  {field}: was {stored.get(field)!r}, is {current.get(field)!r}"
            for field in stored | current
            if stored.get(field) != current.get(field)
        )
        if differences:
            raise InputError(
                f"{self.path} holds a run with another config. Use a new --workdir, or resume that run with "
                f"--config={self.config_file}. The differences:{differences}"
            )

    def _write_metadata(self, dataset: Dataset) -> None:
        """Writes `run.json`. A resumed run keeps its metadata, and its data fingerprint must match `dataset`."""
        if self.latest.has_checkpoint:
            metadata = self._read_metadata()
            if metadata["data_fingerprint"] != dataset.fingerprint:
                raise InputError(
                    f"{self.path} was trained on different data than data.source contains now. Use a new --workdir."
                )
        else:
            package_versions = {name: importlib.metadata.version(name) for name in _RECORDED_PACKAGES}
            metadata = {
                "data_fingerprint": dataset.fingerprint,
                "split_kind": dataset.split_kind,
                "versions": {"python": platform.python_version(), **package_versions},
            }
        write_json(self._metadata_file, {**metadata, "format_version": RUN_FORMAT_VERSION})

    def write_history(self, history: Sequence[HistoryRow]) -> None:
        """Writes `history.csv`, with one `loss_<name>` column per loss term."""
        fields = [field for field in HistoryRow.model_fields if field != "loss_terms"]
        rows = [row.to_columns() for row in history]
        header = [*fields, *sorted({column for row in rows for column in row}.difference(fields))]
        write_csv(self.path / "history.csv", header, [[row.get(column) for column in header] for row in rows])

    def write_ranking(self, round_number: int, ranked_losses: Sequence[tuple[str, float]], hard_count: int) -> None:
        """Writes `hem/round_NN.csv` from (scan id, loss) pairs, hardest first. The first `hard_count` are hard."""
        rows = [(scan_id, loss, int(rank < hard_count)) for rank, (scan_id, loss) in enumerate(ranked_losses)]
        write_csv(self.path / "hem" / f"round_{round_number:02d}.csv", ("scan", "loss", "hard"), rows)
