"""Synchronizes a run directory with remote storage. The job writes to a local copy and uploads it after each save.

Orbax can write checkpoints to gs:// directly, but that is not sufficient: the model file, the history and the reports
must be consistent with the checkpoint, a concurrent job must be detected, and a failed upload must not lose work.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import parse_json, write_atomic
from tfds_thz.files.remote import (
    RemoteStorageError,
    copy_files,
    get_cache_directory,
    list_relative_paths,
    wrap_remote_errors,
)
from tfds_thz.files.sources import compute_digest
from thz_jax.devices import distributed
from thz_jax.training.monitor import get_primary_logger

logger = get_primary_logger(__name__)

_MANIFEST_FILE = "files.json"
"""Lists the files of the last complete upload. It is written last, so that a partial upload is never read."""
_MANIFEST_VERSION = 1
_WRITE_PROBE_FILE = ".writable"

FileStats = dict[str, list[int]]
"""[size in bytes, mtime in ns] by relative path. An empty list marks a remote file whose content is unknown."""


class RemoteSync:
    """A remote run directory and its local working copy.

    Concurrent writers are detected by the remote's revision, a digest of its manifest.

    Args:
      remote: the run directory in remote storage.
      staging_directory: contains the local copy. It outlives a job whose last upload failed.
    """

    def __init__(self, remote: Path, staging_directory: Path) -> None:
        self.remote = remote
        self.local = staging_directory / "run" / remote.name
        self.has_pending_upload = False
        """Whether the local copy may contain changes that have not been uploaded."""
        self._staging_directory = staging_directory
        self._uploaded_stats: FileStats = {}
        self._expected_revisions_file = staging_directory / "states.txt"

    def _read_manifest(self) -> bytes:
        path = self.remote / _MANIFEST_FILE
        return path.read_bytes() if path.exists() else b""

    def _list_remote_files(self) -> set[str]:
        return set(list_relative_paths(self.remote)) - {_WRITE_PROBE_FILE}

    def _compute_revision(self, manifest: bytes) -> str:
        """Returns a digest that changes with every upload. A manually copied run has no manifest."""
        if manifest:
            return compute_digest(manifest.hex())
        return compute_digest(*sorted(self._list_remote_files()))

    def _set_expected_revisions(self, *revisions: str) -> None:
        """Stores the revisions that show that no other job has written since the local copy was made."""
        write_atomic(self._expected_revisions_file, "\n".join(revisions))

    def _is_expected_revision(self, revision: str) -> bool:
        path = self._expected_revisions_file
        return path.exists() and revision in path.read_text().split()

    def _stat_local_files(self) -> FileStats:
        stats = {}
        for name in list_relative_paths(self.local):
            if not name.endswith("lock"):
                stat = (self.local / name).stat()
                stats[name] = [stat.st_size, stat.st_mtime_ns]
        return stats

    def download(self) -> None:
        """Downloads the run, unless a previous job on this machine left a local copy that is at least as recent.

        Also writes a probe file, so that a mistyped or read-only bucket fails before training starts.
        """
        self.has_pending_upload = self._expected_revisions_file.exists()
        with wrap_remote_errors(self.remote):
            manifest = self._read_manifest()
            names = self._list_remote_files()
            if names and not names & {"run.json", _MANIFEST_FILE}:
                raise InputError(
                    f"{self.remote} holds other files and is not a run directory. Use an empty or new --workdir."
                )
            (self.remote / _WRITE_PROBE_FILE).write_bytes(b"")
            (self.remote / _WRITE_PROBE_FILE).unlink(missing_ok=True)
            if manifest:
                try:
                    names &= set(parse_json(manifest)["files"])
                except (ValueError, TypeError, KeyError):
                    raise InputError(
                        f"the manifest {self.remote / _MANIFEST_FILE} is corrupt. Delete it to download all files."
                    ) from None
            revision = self._compute_revision(manifest)
            if self._is_expected_revision(revision):
                logger.info(
                    f"Using the local copy of {self.remote} that the last job left in {self._staging_directory}."
                )
                self._uploaded_stats = {name: [] for name in names}  # every file is uploaded again
                return
            self.discard_local_copy()
            copy_files(names, self.remote, self.local)
        self._uploaded_stats = self._stat_local_files()
        self._set_expected_revisions(revision)

    def _write_manifest(self, stats: FileStats, previous_revision: str) -> str:
        """Writes the manifest and returns the new revision."""
        manifest = json.dumps({"format_version": _MANIFEST_VERSION, "files": stats}).encode()
        revision = self._compute_revision(manifest)
        # A write that reports an error may still have succeeded, so both revisions are expected until it returns.
        self._set_expected_revisions(previous_revision, revision)
        (self.remote / _MANIFEST_FILE).write_bytes(manifest)
        self._set_expected_revisions(revision)
        return revision

    def upload(self) -> None:
        """Uploads the changed files, then writes the manifest, and then deletes obsolete files.

        Only files that this job has downloaded or uploaded are deleted.

        Raises:
          InputError: if another job has written to the remote directory.
        """
        self.has_pending_upload = True
        local_stats = self._stat_local_files()
        with wrap_remote_errors(self.remote):
            manifest = self._read_manifest()
            revision = self._compute_revision(manifest)
            if not self._is_expected_revision(revision):
                self.has_pending_upload = False
                raise InputError(f"another job is training in {self.remote}, so this one stops")
            if not manifest:
                revision = self._write_manifest(self._uploaded_stats, revision)
            changed_names = [name for name in local_stats if local_stats[name] != self._uploaded_stats.get(name)]
            # Register the files before copying, so that the remains of a partial upload are deleted later.
            self._uploaded_stats |= {name: [] for name in changed_names}
            copy_files(changed_names, self.local, self.remote)
            self._write_manifest(local_stats, revision)
            for name in self._uploaded_stats.keys() - local_stats.keys():
                (self.remote / name).unlink(missing_ok=True)
        self._uploaded_stats = local_stats
        self.has_pending_upload = False

    def try_upload(self) -> None:
        """Calls `upload`, and logs a storage error instead of raising it."""
        try:
            self.upload()
        except RemoteStorageError as error:
            logger.warning(f"Warning: {error}. The work is kept locally, and is uploaded with the next checkpoint.")

    def discard_local_copy(self) -> None:
        self._expected_revisions_file.unlink(missing_ok=True)
        shutil.rmtree(self.local.parent, ignore_errors=True)
        self.has_pending_upload = False

    def replace_local_paths(self, text: str) -> str:
        """Replaces the local copy's path in a message with the remote path, which is the one that the user passed."""
        return text.replace(str(self.local), str(self.remote))


@contextlib.contextmanager
def open_remote_sync(remote: Path) -> Iterator[RemoteSync]:
    """Locks and downloads `remote`, and uploads it when the block succeeds. Only process 0 accesses files.

    On exit the local copy is deleted, unless it contains changes that have not been uploaded.
    """
    staging_directory = (get_cache_directory() / "runs" / compute_digest(str(remote))).resolve()
    remote_sync = RemoteSync(remote, staging_directory)
    lock = filelock.FileLock(staging_directory / "lock")

    def lock_and_download() -> None:
        staging_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is training in {remote}") from None
        remote_sync.download()

    try:
        distributed.run_on_primary(lock_and_download)
        yield remote_sync
        distributed.run_on_primary(remote_sync.upload)
    except InputError as error:
        raise InputError(remote_sync.replace_local_paths(str(error))) from None
    finally:
        if lock.is_locked and remote_sync.has_pending_upload:
            logger.warning(
                f"The upload to {remote} is incomplete, and the local copy is kept in {remote_sync.local}. "
                "The same command on this machine sends it."
            )
        elif lock.is_locked:
            remote_sync.discard_local_copy()
        lock.release()
