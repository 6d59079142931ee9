"""Remote paths in a cloud bucket, such as gs://bucket/directory.

Object storage has no locks and no directory rename, so callers work on a local copy and upload complete files.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from tfds_thz.errors import InputError
from tfds_thz.files.threads import thread_map

AnyPath = str | os.PathLike[str]
_REMOTE_SCHEME_PATTERN = re.compile(r"(gs|s3|az|hf):(/+|$)")
"""Accepts any number of slashes, because `pathlib` collapses `gs://` to `gs:/`."""


class RemoteStorageError(InputError):
    """The storage service rejected a request or is unreachable."""


@contextlib.contextmanager
def wrap_remote_errors(remote_path: Path) -> Iterator[None]:
    """Converts any exception in the block to a `RemoteStorageError` that names `remote_path`.

    Each storage client has its own exception types, such as gcsfs's `HttpError`, and most are not an `OSError`.
    """
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f'{remote_path} requires a package that is not installed: {error}. For gs://, install "thz-jax[gcs]".'
        ) from None
    except Exception as error:
        raise RemoteStorageError(f"cannot read or write {remote_path} ({type(error).__name__}: {error})") from None


def is_remote_path(path: AnyPath) -> bool:
    """Returns whether `path` starts with the scheme of a storage service."""
    return bool(_REMOTE_SCHEME_PATTERN.match(os.fspath(path)))


def as_path(path: AnyPath) -> Path:
    """Converts `path` to a local `Path` with `~` expanded, or to an `epath.Path`, which has the same methods.

    Raises:
      InputError: `path` is remote, and the service is unreachable or its client is not installed.
    """
    if not is_remote_path(path):
        return Path(path).expanduser()
    from etils import epath  # slow to import

    url = _REMOTE_SCHEME_PATTERN.sub(r"\1://", os.fspath(path), count=1)
    remote_path = cast(Path, epath.Path(url))
    with wrap_remote_errors(remote_path):
        remote_path.exists()  # reports a connection error now, not at the first read
    return remote_path


def require_local_path(path: AnyPath) -> None:
    """Raises `InputError` if the output path `path` is remote."""
    if is_remote_path(path):
        raise InputError(f"the output path must be local, got {path}. Write to a local directory, then upload it.")


def get_file_size(file: Path) -> int:
    """Returns the size of a local or remote file in bytes."""
    stat_result: Any = file.stat()
    return int(stat_result.length if is_remote_path(file) else stat_result.st_size)


def list_relative_paths(directory: Path) -> Iterator[str]:
    """Yields the relative path of each file under a local or remote directory, recursively and in sorted order."""
    if not directory.is_dir():
        return
    entries = [entry for entry in sorted(set(directory.iterdir())) if not _is_directory_placeholder(entry, directory)]
    for entry, is_directory in zip(entries, thread_map(lambda entry: entry.is_dir(), entries), strict=True):
        if is_directory:
            yield from (f"{entry.name}/{relative_path}" for relative_path in list_relative_paths(entry))
        else:
            yield entry.name


def _is_directory_placeholder(entry: Path, directory: Path) -> bool:
    """Returns whether `entry` is the object `dir/` that the Cloud console and gcsfuse create for a directory.

    That object appears in the directory's own listing, as "" or as `dir`.
    """
    is_listed_as_child = is_remote_path(directory) and entry.name == directory.name and not entry.exists()
    return entry == directory or entry.name == ".." or is_listed_as_child


def copy_files(relative_paths: Iterable[str], source: Path, target: Path) -> None:
    """Copies files concurrently from the directory `source` to the directory `target`. Either may be remote."""

    def copy_file(relative_path: str) -> None:
        if not is_remote_path(target):  # object storage has no directories
            (target / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (target / relative_path).write_bytes((source / relative_path).read_bytes())

    with wrap_remote_errors(source if is_remote_path(source) else target):
        list(thread_map(copy_file, relative_paths))


@contextlib.contextmanager
def ensure_local_file(file: Path) -> Iterator[Path]:
    """Yields `file` if it is local, and otherwise a temporary download that is deleted after the block."""
    if not is_remote_path(file):
        yield file
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_files([file.name], file.parent, Path(temporary_directory))
        yield Path(temporary_directory, file.name)


def download_directory(remote_directory: Path, local_directory: Path) -> None:
    """Downloads an immutable directory, unless `local_directory` exists.

    The copy appears atomically, even if several processes download it concurrently.
    """
    if local_directory.exists():
        return
    local_directory.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(prefix=".fetching", dir=local_directory.parent))
    try:
        copy_files(list_relative_paths(remote_directory), remote_directory, temporary_directory)
        temporary_directory.rename(local_directory)
    except (OSError, RemoteStorageError):
        if not local_directory.exists():  # otherwise another process finished first
            raise
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def get_cache_directory() -> Path:
    """Returns `$XDG_CACHE_HOME/thz_jax`, by default `~/.cache/thz_jax`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thz_jax"
