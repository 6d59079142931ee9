"""The output directories and output files of all commands.

An output directory holds the complete results of one invocation. Inputs are never overwritten, and files that a command
did not write are never deleted or replaced. A file counts as a command's result while its checksum matches the
directory's manifest.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import filelock

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import open_atomic, parse_json, replace_file, to_bytes, write_atomic
from tfds_thz.files.remote import require_local_path

FORMAT_VERSION = 1
METADATA_DIRECTORY = ".thz"
"""The subdirectory of an output directory that holds the manifest, the lock and the backup of the previous results."""
_MANIFEST_FILE = f"{METADATA_DIRECTORY}/written.jsonl"
_LOCK_FILE = f"{METADATA_DIRECTORY}/lock"
_BACKUP_DIRECTORY = f"{METADATA_DIRECTORY}/earlier"

InputPaths = Iterable[str | os.PathLike[str] | None]
"""The files and directories that an invocation reads. `None` and empty strings are skipped."""
FileKind = Literal["export", "coco"]
_FILE_SIGNATURES: dict[FileKind, bytes] = {
    # ONNX with this package's metadata, or StableHLO with that metadata in the function name.
    "export": rb'\A\x08.*\n\x07scan_hw\x12|\{"format_version": \d+, "classes": \[.*?"scan_hw": \[',
    "coco": rb'\A\{"info": \{\}, "images": \[.*"annotations": \[.*"categories": \[.*\]\}\n\Z',
}
"""A single output file has no manifest, so these patterns identify a previous result by its content."""


class _ManifestEntry(NamedTuple):
    command: str
    checksum: str


class OutputDirectory:
    """An output directory that one invocation has locked. Create it with `open_output_directory`.

    The methods take a file's `name` relative to `path`, with `/` as the separator.
    """

    def __init__(self, path: Path, command: str, input_paths: set[Path]) -> None:
        self.path = path
        self._command = command
        self._input_paths = input_paths
        self._written_names: set[str] = set()
        self._manifest_lock = threading.Lock()

    def is_input(self, name: str) -> bool:
        """Returns whether the file `name`, or a subdirectory that contains it, is an input of this invocation."""
        relative_paths = [Path(name), *Path(name).parents[:-1]]
        return bool(self._input_paths & _resolve_paths(self.path / relative_path for relative_path in relative_paths))

    def check_writable(self, name: str) -> None:
        """Raises `InputError` if `name` is an input, or exists and was not written by this invocation."""
        if self.is_input(name):
            raise InputError(f"{self.path / name} is an input, and a result would overwrite it. Choose another --out.")
        if name not in self._written_names and os.path.lexists(self.path / name):
            raise _make_overwrite_error(self.path / name)

    def write(self, name: str, content: bytes | str | Iterator[str]) -> Path:
        """Writes a result file atomically and records it in the manifest. Thread-safe for distinct names.

        Args:
          name: the relative path. An invocation may write the same name again.
          content: the file's content, or an iterator over its chunks.

        Returns:
          The path of the file.
        """
        self.check_writable(name)
        chunks = content if isinstance(content, Iterator) else [content]
        hasher = hashlib.sha256()
        with open_atomic(self.path / name) as stream:
            for chunk in map(to_bytes, chunks):
                hasher.update(chunk)
                stream.write(chunk)
            # The entry is written before the file appears, so that a killed process leaves no unlisted file.
            with self._manifest_lock, (self.path / _MANIFEST_FILE).open("a") as manifest:
                manifest.write(_format_manifest_line(name, _ManifestEntry(self._command, hasher.hexdigest())))
        self._written_names.add(name)
        return self.path / name

    def _back_up_previous_results(self, required_names: Iterable[str], resume: bool) -> None:
        """Moves this command's previous results to the backup directory, or adopts them if `resume` is set."""
        entries = _read_verified_manifest(self.path)
        other_commands = {name: entry.command for name, entry in entries.items() if entry.command != self._command}
        if other_commands and not any(map(self.is_input, other_commands)):
            raise InputError(f"{self.path} holds the results of {min(other_commands.values())}. Choose another --out.")
        previous_names = {name for name in entries if name not in other_commands and not self.is_input(name)}
        if resume:
            self._written_names = previous_names
        names_to_move = set() if resume else previous_names
        for name in set(required_names) - names_to_move:
            self.check_writable(name)
        manifest_lines = (_format_manifest_line(name, entry) for name, entry in entries.items())
        write_atomic(self.path / _MANIFEST_FILE, "".join(manifest_lines))
        # Top-level files go first, so that no table of verdicts or metrics outlives the images that it refers to.
        for name in sorted(names_to_move, key=lambda name: name.count("/")):
            self._move_to_backup(name)

    def _move_to_backup(self, name: str) -> None:
        file = self.path / name
        backup_path = self.path / _BACKUP_DIRECTORY / name
        if backup_path.exists():  # the output of a killed process must not replace the last complete results
            backup_path = self.path / _BACKUP_DIRECTORY / "unfinished" / name
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        if file.stat().st_dev == backup_path.parent.stat().st_dev:
            replace_file(file, backup_path)
        else:  # a subdirectory can be a symlink to another file system
            shutil.move(file, backup_path)
        self._remove_empty_parents(name)

    def _delete_backup(self) -> None:
        backup_directory = self.path / _BACKUP_DIRECTORY
        if not any(path.is_relative_to(backup_directory.resolve()) for path in self._input_paths):
            shutil.rmtree(backup_directory, ignore_errors=True)

    def _delete_written_files(self) -> None:
        for name in self._written_names:
            (self.path / name).unlink(missing_ok=True)
            self._remove_empty_parents(name)

    def _remove_empty_parents(self, name: str) -> None:
        with contextlib.suppress(OSError):  # raised at the first parent that is not empty
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()


@contextlib.contextmanager
def open_output_directory(
    path: Path,
    command: str,
    inputs: InputPaths = (),
    names: Iterable[str] = (),
    *,
    long_running: bool = False,
    resume: bool = False,
) -> Iterator[OutputDirectory]:
    """Locks the directory `path` for one invocation of `command`. Enter it before any work that can fail.

    The previous results are moved to a backup on entry, and the backup is deleted when the block succeeds. If the block
    raises, the files that it wrote are deleted.

    Args:
      path: a local directory, which is created if necessary.
      command: the command's name. A directory with another command's results is rejected, unless one is an input.
      inputs: the paths that must not be overwritten.
      names: the files that the invocation will certainly write. They are checked on entry, so that a conflict is
        reported before the work is done.
      long_running: the invocation runs until it is interrupted, so its files are kept if the block raises.
      resume: continue the previous invocation, whose results stay in place and may be overwritten.

    Raises:
      InputError: `path` is remote, is not a directory, is locked, or has a conflicting file.
    """
    require_local_path(path)
    if os.path.lexists(path) and not path.is_dir():
        raise InputError(f"{path} is not a directory. Choose another --out.")
    metadata_directory = path / METADATA_DIRECTORY
    if metadata_directory.is_symlink():
        raise _make_overwrite_error(metadata_directory)
    output_directory = OutputDirectory(path, command, _resolve_paths(inputs))
    directory_existed = path.exists()
    metadata_existed = metadata_directory.exists()
    with _lock_directory(path):
        try:
            output_directory._back_up_previous_results(names, resume)
            yield output_directory
        except BaseException:
            if not (long_running or resume):
                output_directory._delete_written_files()
            if not directory_existed and [entry.name for entry in path.iterdir()] == [METADATA_DIRECTORY]:
                shutil.rmtree(path, ignore_errors=True)
            elif not metadata_existed and not (path / _MANIFEST_FILE).exists():  # the directory was rejected
                shutil.rmtree(metadata_directory, ignore_errors=True)
            raise
        output_directory._delete_backup()


def prepare_output_file(path: Path, kind: FileKind, inputs: InputPaths = ()) -> Callable[[bytes | str], None]:
    """Validates the path of a single output file before the work that produces its content.

    Args:
      path: a local path that does not exist, or holds a previous result of the same `kind`.
      kind: the file's format.
      inputs: the paths that must not be overwritten.

    Returns:
      A function that writes its argument to `path` atomically.
    """
    require_local_path(path)
    if _resolve_paths([path]) & _resolve_paths(inputs):
        raise InputError(f"{path} is an input, and the result would overwrite it. Choose another path.")
    if path.is_dir():
        raise InputError(f"{path} is a directory, but the output must be a file path")
    if os.path.lexists(path) and not _has_file_signature(path, kind):
        raise _make_overwrite_error(path)
    return functools.partial(write_atomic, path)


def list_results(path: Path) -> dict[str, str]:
    """Returns {file name: the command that wrote it} for the unmodified results in the output directory `path`."""
    return {name: entry.command for name, entry in _read_verified_manifest(path).items()}


def _read_verified_manifest(directory: Path) -> dict[str, _ManifestEntry]:
    """Returns the manifest entries, by file name, whose file still has the recorded checksum."""
    manifest_path = directory / _MANIFEST_FILE
    if not manifest_path.exists():
        return {}
    commands_by_name_and_checksum: dict[str, dict[str, str]] = {}
    for line in manifest_path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a full disk can truncate a line
            fields = parse_json(line)
            if fields["format_version"] == FORMAT_VERSION and _is_contained_path(fields["file"]):
                commands_by_name_and_checksum.setdefault(fields["file"], {})[fields["sha256"]] = fields["command"]
    entries = {}
    for name, commands_by_checksum in commands_by_name_and_checksum.items():
        if _is_regular_file(directory / name):
            checksum = _compute_checksum(directory / name)
            if checksum in commands_by_checksum:
                entries[name] = _ManifestEntry(commands_by_checksum[checksum], checksum)
    return entries


@contextlib.contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    (path / METADATA_DIRECTORY).mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / _LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{path} is locked by a running command. Wait for it, or choose another --out.") from None
    with lock:
        yield


def _format_manifest_line(name: str, entry: _ManifestEntry) -> str:
    fields = {"format_version": FORMAT_VERSION, "command": entry.command, "file": name, "sha256": entry.checksum}
    return json.dumps(fields) + "\n"


def _compute_checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _has_file_signature(path: Path, kind: FileKind) -> bool:
    return _is_regular_file(path) and bool(re.search(_FILE_SIGNATURES[kind], path.read_bytes(), re.DOTALL))


def _is_contained_path(name: str) -> bool:
    """Returns whether `name` is a relative path that cannot leave its base directory."""
    return not Path(name).anchor and ".." not in Path(name).parts


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _resolve_paths(paths: InputPaths) -> set[Path]:
    """Returns the real paths. Unlike `Path.resolve` in Python 3.12, it accepts symlink loops."""
    return {Path(os.path.realpath(os.path.expanduser(path))) for path in paths if path}


def _make_overwrite_error(path: Path) -> InputError:
    return InputError(
        f"cannot overwrite {path}: this command did not write it, or it has been modified since. "
        "Move it, or choose another output path."
    )
