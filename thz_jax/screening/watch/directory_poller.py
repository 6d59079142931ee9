"""Polls directory trees for files that were created, modified or deleted."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from time import perf_counter
from typing import NamedTuple

from tfds_thz.files.sources import is_sidecar_file, is_system_file

_ACTIVE_DURATION_S = 60.0
"""After a subdirectory changes, every poll checks it for this long."""
_POLL_BATCH_SIZE = 300
"""The number of files and inactive subdirectories that one poll checks, round-robin."""
_MAX_MTIME_RESOLUTION_S = 2.0
"""FAT's timestamp resolution. A second change within it leaves a directory's modification time unchanged."""
_BACKOFF_FACTOR = 30
"""A directory with an unchanged stat is listed again after this multiple of the duration of its last listing."""


class FileStat(NamedTuple):
    """The parts of `os.stat_result` that identify a version of a file. The log stores them as a JSON array."""

    size: int
    modified_ns: int
    ctime_ns: int = 0
    """Together with the inode, it reveals a replacement that preserved the size and the modification time."""
    inode: int = 0

    @property
    def size_and_mtime(self) -> tuple[int, int]:
        """The fields that survive a `chmod` or a restore from a backup."""
        return self.size, self.modified_ns


def get_file_stat(path: str | Path) -> FileStat | None:
    """Returns the stat of `path`, that of the link itself for a broken symlink, or None if `path` does not exist."""
    for stat_function in (os.stat, os.lstat):
        with contextlib.suppress(OSError):
            result = stat_function(path)
            return FileStat(result.st_size, result.st_mtime_ns, result.st_ctime_ns, result.st_ino)
    return None


type _FileChange = tuple[str, FileStat | None]


@dataclass
class _DirectoryState:
    real_path: str
    entry_names: set[str] = field(default_factory=set)
    stat: FileStat | None = None
    last_change_s: float = 0.0
    next_listing_s: float = 0.0


class DirectoryPoller:
    """Detects changes by polling, which also works on network shares, where the OS sends no change notifications.

    A poll checks a fixed number of files and lists the directories that changed, so its cost does not grow with the
    number of old scans. Paths are stored as `str`, which takes a fraction of the memory and time of `Path`.

    Attributes:
      has_polled: whether the first poll, which reports all existing files, is done.
      listing_errors: the error message for each directory that currently cannot be listed. Its files are assumed to
        still exist.
    """

    def __init__(self, roots: Sequence[Path], is_ignored: Callable[[str], bool]) -> None:
        """Watches the trees under `roots`, except the files and directories whose real path `is_ignored` accepts."""
        self._is_ignored = is_ignored
        self._roots = list({os.path.realpath(root): str(root) for root in roots}.values())
        self._directories = {root: _DirectoryState(os.path.realpath(root)) for root in self._roots}
        self._real_paths = {directory.real_path for directory in self._directories.values()}
        self._active_directories: dict[str, None] = {}  # an ordered set
        # All files and subdirectories in round-robin order, each file with its last stat.
        self._poll_queue: OrderedDict[str, FileStat | None] = OrderedDict()
        self.has_polled = False
        self.listing_errors: dict[str, str] = {}

    @property
    def has_unavailable_root(self) -> bool:
        """Whether a root directory currently cannot be listed."""
        return any(root in self.listing_errors for root in self._roots)

    def poll_changes(self, now_s: float) -> dict[Path, FileStat | None]:
        """Returns the new stat of each file that changed since it was last checked, or None if it was deleted."""
        paths_to_check = dict.fromkeys(self._roots) | self._active_directories
        for _ in range(min(_POLL_BATCH_SIZE, len(self._poll_queue))):
            path = next(iter(self._poll_queue))
            paths_to_check[path] = None
            self._poll_queue.move_to_end(path)
        changes: list[_FileChange] = []
        for path in paths_to_check:
            if self.listing_errors and self._is_under_unavailable_directory(path):
                continue
            if path in self._directories:
                changes += self._poll_directory(path, now_s)
            elif path in self._poll_queue and (stat := get_file_stat(path)) != self._poll_queue[path]:
                self._poll_queue[path] = stat
                changes += self._replace_entry(path, now_s) if os.path.isdir(path) else [(path, stat)]
        self.has_polled = True
        return {Path(path): stat for path, stat in changes}

    def _is_under_unavailable_directory(self, path: str) -> bool:
        return path.startswith(tuple(os.path.join(directory, "") for directory in self.listing_errors))

    def _poll_directory(self, path: str, now_s: float) -> Iterator[_FileChange]:
        """Lists the directory if its stat changed or its backoff elapsed, and yields its new and deleted files."""
        directory = self._directories[path]
        stat = get_file_stat(path)
        if stat != directory.stat:
            directory.stat = stat
            directory.last_change_s = now_s
            if self.has_polled:
                self._active_directories[path] = None
        elif now_s < directory.next_listing_s:
            return
        elif now_s - directory.last_change_s > _ACTIVE_DURATION_S:
            self._active_directories.pop(path, None)

        start_s = perf_counter()
        try:
            entry_names = set(os.listdir(path))
        except OSError as error:
            if path in self._poll_queue and os.path.isfile(path):
                yield from self._replace_entry(path, now_s)
            elif path in self._roots or stat:  # a deleted subdirectory is removed when its parent is listed
                self.listing_errors[path] = error.strerror or str(error)
            return
        self.listing_errors.pop(path, None)
        deleted_names = directory.entry_names - entry_names
        new_names = entry_names - directory.entry_names
        directory.entry_names = entry_names
        directory.next_listing_s = now_s + min(_BACKOFF_FACTOR * (perf_counter() - start_s), _MAX_MTIME_RESOLUTION_S)
        for name in deleted_names:
            yield from self._remove_entry(os.path.join(path, name))
        for name in sorted(new_names):
            yield from self._add_entry(os.path.join(path, name), now_s)

    def _add_entry(self, path: str, now_s: float) -> Iterator[_FileChange]:
        """Starts tracking a file or a directory tree, and yields its files."""
        name = PurePath(os.path.basename(path))
        if is_system_file(name):
            return
        is_symlink = os.path.islink(path)
        parent = self._directories[os.path.dirname(path)]
        real_path = os.path.realpath(path) if is_symlink else os.path.join(parent.real_path, name)
        if os.path.isdir(path):
            # The target of a symlink can be tracked already, or be reached later in this poll.
            is_tracked = real_path in self._real_paths or (is_symlink and self._is_under_root(real_path))
            if not is_tracked and not self._is_ignored(real_path):
                self._real_paths.add(real_path)
                self._directories[path] = _DirectoryState(real_path)
                self._poll_queue[path] = None
                yield from self._poll_directory(path, now_s)
        elif not is_sidecar_file(name) and not self._is_ignored(real_path):
            stat = get_file_stat(path)
            self._poll_queue[path] = stat
            yield path, stat or FileStat(0, 0)  # a listed file is reported even if it is already deleted

    def _is_under_root(self, real_path: str) -> bool:
        path = Path(real_path)
        real_roots = [self._directories[root].real_path for root in self._roots]
        return any(path.is_relative_to(root) and not is_system_file(path.relative_to(root)) for root in real_roots)

    def _replace_entry(self, path: str, now_s: float) -> Iterator[_FileChange]:
        """Handles a file that was replaced by a directory, or a directory that was replaced by a file."""
        yield from self._remove_entry(path)
        yield from self._add_entry(path, now_s)

    def _remove_entry(self, path: str) -> Iterator[_FileChange]:
        """Stops tracking a file or a directory tree, and yields its files as deleted."""
        if path not in self._poll_queue:
            return
        del self._poll_queue[path]
        if directory := self._directories.pop(path, None):
            self._real_paths.remove(directory.real_path)
            self._active_directories.pop(path, None)
            self.listing_errors.pop(path, None)
            for name in directory.entry_names:
                yield from self._remove_entry(os.path.join(path, name))
        else:
            yield path, None
