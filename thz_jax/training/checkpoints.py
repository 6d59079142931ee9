"""Orbax checkpoints. Each contains a flat dict of arrays and a JSON record with their checksum."""

import contextlib
import errno
import os
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tfds_thz.errors import InputError
from tfds_thz.files.sources import walk_files
from tfds_thz.logs import get_logger, suppress_library_logs
from thz_jax.inference.model_file import compute_checksum

# Orbax logs through absl while it is imported, and absl would then add a handler to the caller's root logger.
with suppress_library_logs():
    import orbax.checkpoint as ocp

logger = get_logger(__name__)

_INDEX_DIGITS = 6
_TENSORSTORE_ERRNO_PATTERN = re.compile(r"os_error_code='(\d+)'")
_READ_ATTEMPTS = 2
"""Orbax reports a file whose `stat` fails as missing, so a transient error shows only in that a retry succeeds."""
_MAX_LISTED_DIFFERENCES = 5
_READ_CHUNK_BYTES = 2**24


def _flatten_with_keys(tree: Any) -> dict[str, Any]:
    """Returns the leaves of `tree` by their path. These keys are stored in the checkpoint."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="|"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class _CheckpointManager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Returns False. The trainer handles SIGTERM itself, and querying JAX's disabled preemption service fails."""
        return False


class CheckpointStore:
    """Consecutively numbered checkpoints in one directory. The last two are kept, in case the latest is corrupt."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()

    @property
    def latest_index(self) -> int:
        """The index of the latest checkpoint, starting at 1, or 0 if there is none."""
        return max((int(path.name) for path in self.directory.glob("[0-9]" * _INDEX_DIGITS)), default=0)

    @property
    def has_checkpoint(self) -> bool:
        return self.latest_index > 0

    def _open_manager(self) -> contextlib.closing[ocp.CheckpointManager]:
        # One process saves the entire state, so Orbax must not wait for the others.
        single_process = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
        registry = ocp.handlers.create_default_handler_registry(
            arrays=ocp.PyTreeCheckpointHandler(multiprocessing_options=single_process),
            record=ocp.JsonCheckpointHandler(multiprocessing_options=single_process),
        )
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2,
            step_format_fixed_length=_INDEX_DIGITS,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,  # see AsyncWriter
            multiprocessing_options=single_process,
            # Orbax would still call the coordinator's barrier as task 0. On a TPU pod, process 0 may be another task.
            async_options=ocp.AsyncOptions(barrier_sync_fn=lambda *, key, timeout_ms: None),
        )
        self.directory.mkdir(parents=True, exist_ok=True)
        return contextlib.closing(_CheckpointManager(self.directory, options=options, handler_registry=registry))

    def save(self, tree: Any, record: dict[str, Any]) -> None:
        """Saves a pytree of arrays and a JSON record atomically: Orbax writes a temporary directory and renames it."""
        arrays = {key: np.asarray(leaf) for key, leaf in _flatten_with_keys(jax.device_get(tree)).items()}
        save_args = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays),
            record=ocp.args.JsonSave({"crc32": compute_checksum(arrays), **record}),
        )
        try:
            with self._open_manager() as manager:
                manager.save((manager.latest_step() or 0) + 1, args=save_args, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = "the disk is full" if "No space left" in str(error) else str(error).split(" [")[0]
            for temporary_directory in self.directory.glob("*tmp*"):
                shutil.rmtree(temporary_directory, ignore_errors=True)
            raise InputError(
                f"cannot save a checkpoint in {self.directory}: {cause}. "
                "The previous checkpoint is intact; run the same command to resume."
            ) from None

    def restore(self, template: Any) -> tuple[Any, dict[str, Any]] | None:
        """Restores the latest valid checkpoint, and renames newer, corrupt ones to `damaged-<index>`.

        Args:
          template: a pytree with the structure of the saved one. Only the shapes of its leaves are used.

        Returns:
          The pytree of NumPy arrays and the JSON record, or None if there is no checkpoint.

        Raises:
          InputError: if every checkpoint is corrupt, or if the latest one that is not corrupt cannot be read or does
            not match `template`. No checkpoint is renamed then.
        """
        if not self.has_checkpoint:
            return None
        corrupt_names: list[str] = []
        with self._open_manager() as manager:
            for index in sorted(manager.all_steps(), reverse=True):
                checkpoint_path = self.directory / f"{index:0{_INDEX_DIGITS}d}"
                if checkpoint := _read_checkpoint(manager, index, checkpoint_path):
                    arrays, record = checkpoint
                    tree = _unflatten_like(template, arrays, checkpoint_path)
                    break
                corrupt_names.append(checkpoint_path.name)
            else:
                raise InputError(
                    f"every checkpoint in {self.directory} is corrupt. Restore a backup, or use a new --workdir."
                )
        for name in corrupt_names:
            logger.warning(f"The checkpoint {self.directory / name} is corrupt. Resuming from the previous one.")
            quarantine_path = self.directory / f"damaged-{name}"
            shutil.rmtree(quarantine_path, ignore_errors=True)
            (self.directory / name).rename(quarantine_path)
        return tree, record


def _read_checkpoint(
    manager: ocp.CheckpointManager, index: int, path: Path
) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
    """Returns the arrays and the record of the checkpoint `index`, whose directory is `path`, or None if it is corrupt.

    Raises:
      InputError: if the operating system fails to read its files.
    """
    restore_args = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), record=ocp.args.JsonRestore())
    for _ in range(_READ_ATTEMPTS):
        try:
            restored = manager.restore(index, args=restore_args)
            arrays = {key: np.asarray(array) for key, array in restored["arrays"].items()}
            record = dict(restored["record"])
            if compute_checksum(arrays) == record.pop("crc32"):
                return arrays, record
        except MemoryError:
            raise
        except Exception as error:  # the exception type depends on which file is corrupt
            if cause := _find_os_error(error) or _probe_files(path):
                raise InputError(
                    f"cannot read the checkpoint {path}: {cause}. It is unchanged; resume once it is readable."
                ) from None
    return None


def _find_os_error(error: BaseException | None) -> str:
    """Returns the description of the system error that caused `error`, or an empty string if there is none.

    A missing file is corruption, and does not count.
    """
    while error is not None:
        error_number = error.errno if isinstance(error, OSError) else None
        if match := _TENSORSTORE_ERRNO_PATTERN.search(str(error)):  # TensorStore raises ValueError
            error_number = int(match[1])
        if error_number and error_number != errno.ENOENT:
            return os.strerror(error_number)
        error = error.__cause__ or error.__context__
    return ""


def _probe_files(directory: Path) -> str:
    """Reads all files in `directory`, and returns the first error or an empty string. Orbax may hide the cause."""
    try:
        for path in walk_files(directory):
            with path.open("rb") as stream:
                while stream.read(_READ_CHUNK_BYTES):
                    pass
    except OSError as error:
        return f"{error.strerror}: {error.filename}"
    return ""


def _unflatten_like(template: Any, arrays: dict[str, np.ndarray], path: Path) -> Any:
    """Returns the `arrays` of the checkpoint `path` as a pytree. Raises `InputError` if `template` differs."""
    expected_shapes = {key: np.shape(leaf) for key, leaf in _flatten_with_keys(template).items()}
    stored_shapes = {key: array.shape for key, array in arrays.items()}
    differences = [
        f"\n  {key}: {stored_shapes.get(key, 'absent')} in the checkpoint, {expected_shapes.get(key, 'absent')} now"
        for key in expected_shapes | stored_shapes
        if stored_shapes.get(key) != expected_shapes.get(key)
    ]
    if differences:
        raise InputError(
            f"the checkpoint {path} is intact, but its parameter tree differs from the model's. Resume it with the "
            "versions of thz-jax and of any plug-in that started it (see run.json), or use a new --workdir. "
            f"Arrays that differ ({len(differences)}):{''.join(differences[:_MAX_LISTED_DIFFERENCES])}"
        )
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[key] for key in expected_shapes])
