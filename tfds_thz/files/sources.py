"""Lists and reads the files of a source: a directory, or a zip archive that is read without extracting it."""

import hashlib
import os
import shutil
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Self

from tfds_thz.errors import InputError
from tfds_thz.files.remote import (
    AnyPath,
    as_path,
    get_file_size,
    is_remote_path,
    list_relative_paths,
    wrap_remote_errors,
)
from tfds_thz.files.threads import thread_map
from tfds_thz.limits import MAX_LIST_BYTES, MAX_UNPACKED_BYTES

SourcePaths = AnyPath | Sequence[AnyPath]
"""One source, or several as a list or a comma-separated string, oldest first."""

_DOWNLOAD_CHUNK_BYTES = 64 * 2**20
_SIDECAR_SUFFIXES = {
    ".xml",
    ".json",
    ".txt",
    ".yaml",
    ".yml",
    ".names",
    ".labels",
    ".cache",
    ".csv",
    ".md",
    ".log",
    ".ini",
}
_SIDECAR_NAMES = {"thumbs.db", "ehthumbs.db", "icon\r", "obj.data", "readme", "license"}


@dataclass(frozen=True)
class SourceFile:
    """A lazily read file on disk, in a bucket, in a zip archive or in memory.

    Attributes:
      path: the path that messages show, usually relative to the source.
      size_bytes: the uncompressed size.
      load: returns the content, without a size check. Use `read` instead.
    """

    path: PurePosixPath
    size_bytes: int
    load: Callable[[], bytes]

    @classmethod
    def from_path(cls, path: Path, display_path: PurePath) -> Self:
        """Wraps the local or remote file `path`, which messages call `display_path`."""
        size_bytes = get_file_size(path) if path.exists() else 0  # a broken symlink is reported when it is read
        return cls(PurePosixPath(display_path.as_posix()), size_bytes, path.read_bytes)

    @classmethod
    def from_bytes(cls, name: str, content: bytes) -> Self:
        """Wraps in-memory `content` as a file with the path `name`."""
        return cls(PurePosixPath(name), len(content), partial(bytes, content))

    @property
    def stem(self) -> str:
        """The file name without its suffix, normalized as a scan id."""
        return normalize_scan_id(self.path.stem)

    @property
    def suffix(self) -> str:
        """The suffix in lower case, including the dot."""
        return self.path.suffix.lower()

    def read_text(self) -> str:
        """Returns the content decoded as UTF-8, without a byte order mark."""
        try:
            return self.read(MAX_LIST_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{self.path}: must be saved as UTF-8") from None

    def read_lines(self) -> list[str]:
        """Returns the non-blank lines, stripped of surrounding whitespace."""
        return list(filter(None, map(str.strip, self.read_text().splitlines())))

    def read(self, limit_bytes: int) -> bytes:
        """Returns the content. Raises `InputError` if the file is unreadable or larger than `limit_bytes`."""
        if self.size_bytes > limit_bytes:
            raise InputError(f"{self.path}: {self.size_bytes:,} bytes is over the limit of {limit_bytes:,}")
        try:
            return self.load()
        except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise InputError(f"{self.path}: cannot be read: {error}") from None


def normalize_scan_id(stem: str) -> str:
    """Returns a file stem as valid Unicode in NFC form, so that ids match on macOS, which stores names as NFD."""
    return unicodedata.normalize("NFC", stem.encode(errors="backslashreplace").decode())


def is_system_file(path: PurePath) -> bool:
    """Returns whether a path, relative to its source, is hidden or under `__MACOSX`, as OS and editor files are."""
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts if part != "..")


def is_sidecar_file(path: PurePath) -> bool:
    """Returns whether the file name marks a non-image file: annotations, a list, documentation or a system file."""
    return (
        is_system_file(PurePath(path.name))
        or path.suffix.lower() in _SIDECAR_SUFFIXES
        or path.name.lower() in _SIDECAR_NAMES
    )


def walk_files(directory: Path) -> Iterator[Path]:
    """Yields the files under a local directory in sorted order. Follows symlinks and skips system files.

    Raises:
      OSError: a subdirectory cannot be listed.
    """

    def raise_error(error: OSError) -> None:
        raise error

    visited_real_paths = set()
    for parent, directory_names, file_names in os.walk(directory, onerror=raise_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_real_paths:
            directory_names.clear()
            continue
        visited_real_paths.add(real_path)
        directory_names[:] = sorted(name for name in directory_names if not is_system_file(PurePath(name)))
        yield from (Path(parent, name) for name in sorted(file_names) if not is_system_file(PurePath(name)))


def list_source_paths(source: SourcePaths) -> list[str]:
    """Returns the non-empty paths in `source`. A string is split at each comma that is not part of an existing path."""
    if not isinstance(source, str):
        paths = [source] if isinstance(source, os.PathLike) else source
        return [os.fspath(path) for path in paths if path]
    if "," not in source:
        return [source] if source else []
    parts = source.split(",")
    split_paths = []
    while parts:
        part_count = len(parts)
        while part_count > 1 and not _is_existing_path(",".join(parts[:part_count]).strip()):
            part_count -= 1
        split_paths.append(",".join(parts[:part_count]).strip())
        del parts[:part_count]
    return list(filter(None, split_paths))


def _is_existing_path(path: str) -> bool:
    try:
        return as_path(path).exists()
    except (OSError, InputError):  # joined paths may exceed the limit on a name's length, or form an invalid URL
        return False


def list_source_files(source: str | os.PathLike[str]) -> list[SourceFile]:
    """Returns the files of a local or remote directory or zip archive, without system files.

    Raises:
      InputError: `source` does not exist, is not a valid zip archive, or exceeds `MAX_UNPACKED_BYTES`.
    """
    path = as_path(source)
    if is_remote_path(path) and path.is_dir():
        names = [name for name in map(PurePosixPath, list_relative_paths(path)) if not is_system_file(name)]
        return list(thread_map(lambda name: SourceFile.from_path(path / name, name), names))
    if path.is_dir():
        return [SourceFile.from_path(file, file.relative_to(path)) for file in walk_files(path)]
    if not path.exists():
        raise InputError(f"the source {path} does not exist")
    return _list_zip_members(path)


def _list_zip_members(path: Path) -> list[SourceFile]:
    try:
        archive = zipfile.ZipFile(_download_to_temporary_file(path) if is_remote_path(path) else path)
    except zipfile.BadZipFile:
        raise InputError(f"the source {path} is neither a directory nor a complete zip file") from None
    members = [member for member in archive.infolist() if not member.is_dir()]
    unpacked_bytes = sum(member.file_size for member in members)
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to {unpacked_bytes:,} bytes, over the limit of {MAX_UNPACKED_BYTES:,}")
    files = [
        SourceFile(
            path=PurePosixPath(member.filename.replace("\\", "/")),
            size_bytes=member.file_size,
            load=partial(_read_zip_member, archive, member),
        )
        for member in members
    ]
    return sorted((file for file in files if not is_system_file(file.path)), key=lambda file: file.path)


def _download_to_temporary_file(remote_path: Path) -> IO[bytes]:
    """Returns a local copy that is deleted when it is closed.

    Reading an archive remotely would cost requests for each member, and TensorFlow's remote files cannot seek.
    """
    temporary_file = tempfile.TemporaryFile()  # noqa: SIM115 (the ZipFile keeps it open)
    with wrap_remote_errors(remote_path), remote_path.open("rb") as stream:
        shutil.copyfileobj(stream, temporary_file, _DOWNLOAD_CHUNK_BYTES)
    return temporary_file


def _read_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        return stream.read(member.file_size)  # bounded, even if the header understates the size


def prefer_directory(files: Sequence[SourceFile], directory_name: str) -> list[SourceFile]:
    """Returns the files under a directory with the lower-case name `directory_name`, or all files if there are none.

    A VOC dataset keeps masks and the split lists of other tasks beside its standard directories.
    """
    preferred_files = [file for file in files if directory_name in (part.lower() for part in file.path.parent.parts)]
    return preferred_files or list(files)


def compute_digest(*parts: str) -> str:
    """Returns the first 16 hex digits of the SHA-256 of the NUL-separated `parts`."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:16]
