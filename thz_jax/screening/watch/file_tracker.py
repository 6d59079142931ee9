"""Reads each new file as soon as it is detected, and queues it for inference once it is completely written.

A scanner can replace or move a file at any time, so the content is buffered in memory from the first read.
A file's states are unread, pending (buffered, waiting for its debounce time), ready, and processed.
"""

import hashlib
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tfds_thz.errors import InputError
from tfds_thz.files.sources import is_sidecar_file
from tfds_thz.scans.images import decode_scan
from thz_jax.inference.image_loading import read_file
from thz_jax.screening.watch.directory_poller import DirectoryPoller, FileStat, get_file_stat

DEBOUNCE_S = 0.15
"""A PNG or JPEG with its end marker is ready after it has been unchanged for this long."""
NO_END_MARKER_DEBOUNCE_S = 1.0
"""The same for other formats, which have no end marker and can be preallocated before they are filled."""
INCOMPLETE_FILE_TIMEOUT_S = 5.0
"""The same for a file that cannot be decoded, has a temporary suffix, or has a constant edge that may be unfilled."""
_TEMPORARY_SUFFIXES = {".part", ".partial", ".filepart", ".tmp", ".crdownload", ".lock"}
_PNG_AND_JPEG_SIGNATURES = (b"\x89PNG", b"\xff\xd8")
_PNG_AND_JPEG_END_MARKERS = (b"IEND\xaeB`\x82", b"\xff\xd9")
_MAX_BUFFERED_BYTES = 2**29
_MAX_BUFFERED_BACKLOG_FILES = 16
"""The limit on files from before the start that are read ahead, and so on those that a new scan can queue behind."""
_RECENT_FILE_COUNT = 8
_BACKOFF_FACTOR = 100
"""The next recent file is re-read after this multiple of the duration of the last re-read."""
_MAX_REWRITTEN_FRACTION = 0.05
"""The fraction of non-zero bytes that can change while a file grows, because a header is often written last."""
_MISSED_FILE_CAUSE = "the file was replaced or moved before it was completely read"
_PARTIAL_WRITE_CAUSE = "the file changed or was removed so soon that it may have been partially written"


class ProcessedFile(NamedTuple):
    """Identifies the version of a file that was queued for inference."""

    stat: FileStat
    digest: str = ""
    """The SHA-256 of the content, or the read error. It is empty if the content is unknown."""

    def is_same_scan(self, previous: "ProcessedFile | None") -> bool:
        """Returns whether both are one scan. A rewrite makes a new scan; `chmod` or a restore from backup does not."""
        if previous is None:
            return False
        return self.stat.size_and_mtime == previous.stat.size_and_mtime and self.digest == previous.digest

    def matches_stat(self, stat: FileStat) -> bool:
        """Returns whether `stat` is this version's. If no ctime and inode were recorded, they are not compared."""
        return self.stat in (stat, FileStat(stat.size, stat.modified_ns))


class ReadyFile(NamedTuple):
    """A file that is queued for inference."""

    path: Path
    version: ProcessedFile
    seen_s: float
    """The Unix time at which this content was first read."""
    content: bytes = b""
    cause: str = ""
    """If not empty, the reason why the verdict cannot be `clear`, whatever the model detects."""
    is_backlog: bool = False
    """Whether this content existed before the watch started."""


class _UnreadFile(NamedTuple):
    stat: FileStat
    detected_s: float


@dataclass
class PendingFile:
    """A buffered snapshot of a file that may still be being written.

    Attributes:
      stat: the latest stat at which the file had this content.
      content: the file's bytes, or none if reading failed.
      read_error: the reason why reading failed, or "".
      seen_s: the Unix time of the read.
      buffered_s: the poll time of the read.
      unchanged_s: how long the file has been observed with this content.
      missing_since_s: the poll time since which the path has not existed, or None if it exists.
      is_backlog: whether this content existed at the first poll.
    """

    stat: FileStat
    content: bytes
    read_error: str
    seen_s: float
    buffered_s: float
    unchanged_s: float = 0.0
    missing_since_s: float | None = None
    is_backlog: bool = False

    @property
    def version(self) -> ProcessedFile:
        """The identity of this snapshot."""
        return ProcessedFile(self.stat, self.read_error or hashlib.sha256(self.content).hexdigest())

    @cached_property
    def debounce_s(self) -> float | None:
        """How long the content must stay unchanged to count as complete, or None if it cannot be decoded."""
        try:
            pixels = decode_scan(self.content, "")
        except InputError:
            return None
        if self.content.startswith(_PNG_AND_JPEG_SIGNATURES) and self.content.endswith(_PNG_AND_JPEG_END_MARKERS):
            return DEBOUNCE_S
        edges = (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1])
        has_constant_edge = any(np.ptp(edge) == 0 for edge in edges)
        return INCOMPLETE_FILE_TIMEOUT_S if has_constant_edge else NO_END_MARKER_DEBOUNCE_S

    def is_unchanged_in(self, later: "PendingFile") -> bool:
        """Returns whether `later` has the same content, read error, size and modification time."""
        return (
            later.content == self.content
            and later.read_error == self.read_error
            and later.stat.size_and_mtime == self.stat.size_and_mtime
        )

    def is_continued_by(self, later: "PendingFile") -> bool:
        """Returns whether `later` continues the same write: bytes were appended, or zero bytes were filled in."""
        if self.read_error:
            return self.stat.inode == later.stat.inode
        if len(later.content) < len(self.content):
            return False
        old_bytes = np.frombuffer(self.content, np.uint8)
        new_bytes = np.frombuffer(later.content, np.uint8, len(self.content))
        rewritten_count = np.count_nonzero((old_bytes != new_bytes) & (old_bytes != 0))
        has_grown = len(later.content) > len(self.content)
        max_rewritten_count = _MAX_REWRITTEN_FRACTION * np.count_nonzero(old_bytes) if has_grown else 0
        return bool(rewritten_count <= max_rewritten_count)


class FileTracker:
    """Turns a poller's changes into a queue of complete files. One thread calls `poll`, and another consumes `ready`.

    Attributes:
      poller: reports the changed files.
      ready: the files that await inference, oldest first.
    """

    def __init__(self, poller: DirectoryPoller, get_logged_version: Callable[[Path], ProcessedFile | None]) -> None:
        """`get_logged_version` returns the last version of a file in the log, so that a restart does not repeat it."""
        self.poller = poller
        self.ready: deque[ReadyFile] = deque()
        self._get_logged_version = get_logged_version
        self._processed: dict[Path, ProcessedFile] = {}
        self._pending: dict[Path, PendingFile] = {}
        self._unread: OrderedDict[Path, _UnreadFile] = OrderedDict()
        self._backlog: OrderedDict[Path, _UnreadFile] = OrderedDict()  # unread files that existed at the first poll
        self._recent_paths: deque[Path] = deque(maxlen=_RECENT_FILE_COUNT)
        self._reread_count = 0
        self._next_reread_s = 0.0

    def list_buffered_paths(self) -> list[Path]:
        """Returns the pending and ready files, except sidecar files with a temporary suffix, such as `a.json.tmp`."""
        pending_paths = [path for path in self._pending.copy() if not is_sidecar_file(path.with_suffix(""))]
        return [*pending_paths, *(file.path for file in self.ready.copy())]

    def poll(self, now_s: float) -> None:
        """Reads new and changed files, and appends the complete ones to `ready`. `now_s` is a monotonic time."""
        queue = self._unread if self.poller.has_polled else self._backlog
        changes = self.poller.poll_changes(now_s)
        for path in sorted(changes, key=lambda path: (changes[path] or FileStat(0, 0)).modified_ns):
            stat = changes[path]
            if self._register_change(path, stat, now_s) and stat:
                queue[path] = _UnreadFile(stat, now_s)
        previously_pending = list(self._pending)
        self._buffer_unread_files(now_s)
        for path in previously_pending:
            if path in self._pending:
                self._recheck_file(path, now_s)
        if self._recent_paths and now_s >= self._next_reread_s:
            self._reread_recent_file(now_s)

    def flush_deleted_files(self) -> None:
        """Prepares for shutdown: leaves in `ready` exactly the buffered files that a restart would not find on disk."""
        for path, pending in self._pending.items():
            current = _read_snapshot(path, 0.0)
            if not (current and pending.is_continued_by(current)):
                self._enqueue_superseded(path, pending, current)
        deleted_files = [file for file in self.ready if get_file_stat(file.path) != file.version.stat]
        self.ready.clear()
        self.ready.extend(deleted_files)

    def _register_change(self, path: Path, stat: FileStat | None, now_s: float) -> bool:
        """Updates the state of a changed file, and returns whether it must be read."""
        if path in self._pending:
            return False
        if unread := self._unread.pop(path, None) or self._backlog.pop(path, None):
            self._enqueue_if_missed(path, unread, stat, now_s)
        if stat is None:
            self._processed.pop(path, None)
            return False
        previous = self._get_last_version(path)
        if previous and previous.matches_stat(stat):
            self._processed[path] = previous._replace(stat=stat)
            self._add_recent_path(path)
            return False
        return True

    def _reread_recent_file(self, now_s: float) -> None:
        """Re-reads one recent file, round-robin, because a write through a memory map can leave the stat unchanged."""
        self._reread_count += 1
        path = self._recent_paths[self._reread_count % len(self._recent_paths)]
        start_s = perf_counter()
        if path not in self._pending and path not in self._unread:
            self._buffer_file(path, now_s)
        self._next_reread_s = now_s + _BACKOFF_FACTOR * (perf_counter() - start_s)

    def _buffer_unread_files(self, now_s: float) -> None:
        """Reads new files, and then the backlog, until the buffer is full."""
        if not (self._unread or self._backlog):
            return
        buffered_bytes = sum(len(pending.content) for pending in self._pending.values())
        buffered_bytes += sum(len(file.content) for file in self.ready.copy())
        while buffered_bytes < _MAX_BUFFERED_BYTES:
            is_backlog = not self._unread
            if self._unread:
                path, unread = self._unread.popitem(last=False)
            elif self._backlog and self._can_read_backlog():
                path, unread = self._backlog.popitem(last=False)
            else:
                return
            stat = self._buffer_file(path, now_s)
            self._enqueue_if_missed(path, unread, stat, now_s)
            if path in self._pending:
                self._pending[path].is_backlog = is_backlog
                buffered_bytes += len(self._pending[path].content)

    def _can_read_backlog(self) -> bool:
        buffered_count = len(self._pending) + len(self.ready)
        return buffered_count < _MAX_BUFFERED_BACKLOG_FILES and not self.poller.has_unavailable_root

    def _enqueue_if_missed(self, path: Path, unread: _UnreadFile, current_stat: FileStat | None, now_s: float) -> None:
        """Queues an entry without content if the detected version of a file disappeared before it was read."""
        if current_stat:
            is_same_version = current_stat.size_and_mtime == unread.stat.size_and_mtime
            may_be_same_write = now_s - unread.detected_s < NO_END_MARKER_DEBOUNCE_S
            if is_same_version or may_be_same_write:
                return
        if not _has_temporary_suffix(path):
            # The size -1 matches no real stat, so the file is read if it reappears.
            version = ProcessedFile(FileStat(-1, unread.stat.modified_ns))
            self.ready.append(ReadyFile(path, version, time.time(), cause=_MISSED_FILE_CAUSE))

    def _buffer_file(self, path: Path, now_s: float) -> FileStat | None:
        """Reads a file and makes it pending, unless this version was processed. Returns its stat, or None."""
        snapshot = _read_snapshot(path, now_s)
        if snapshot is None:
            return None
        version = snapshot.version
        previous = self._get_last_version(path)
        if version.is_same_scan(previous) or (previous and not previous.digest and previous.matches_stat(version.stat)):
            self._processed[path] = version
            return snapshot.stat
        for old_path, pending in list(self._pending.items()):
            is_moved = pending.stat.inode == snapshot.stat.inode and get_file_stat(old_path) is None
            if is_moved and pending.is_continued_by(snapshot):
                del self._pending[old_path]
        self._pending[path] = snapshot
        return snapshot.stat

    def _recheck_file(self, path: Path, now_s: float) -> None:
        """Compares a pending file with the disk, and queues it if it is complete, replaced or deleted."""
        pending = self._pending[path]
        current = _read_snapshot(path, now_s)
        if current is None:  # the next polls show whether it was renamed
            if pending.missing_since_s is None:
                pending.missing_since_s = now_s
            if now_s - pending.missing_since_s >= DEBOUNCE_S:
                self._enqueue_superseded(path, self._pending.pop(path), None)
                self._processed.pop(path, None)
        elif not pending.is_unchanged_in(current):
            if not pending.is_continued_by(current):
                self._enqueue_superseded(path, pending, current)
            self._pending[path] = current
        else:
            pending.stat = current.stat
            pending.unchanged_s = now_s - pending.buffered_s
            pending.missing_since_s = None
            if self._is_ready(path, pending):
                self._enqueue(path, pending, pending.read_error)
                del self._pending[path]

    def _is_ready(self, path: Path, pending: PendingFile) -> bool:
        if pending.unchanged_s < DEBOUNCE_S:  # checked first, because `debounce_s` decodes the file
            return False
        debounce_s = None if _has_temporary_suffix(path) else pending.debounce_s
        if pending.unchanged_s < (debounce_s or INCOMPLETE_FILE_TIMEOUT_S):
            return False
        # When file names are reused, only the order separates people, so such a file waits for all older ones.
        is_reused_name = self._get_last_version(path) is not None
        return not (is_reused_name and any(other.buffered_s < pending.buffered_s for other in self._pending.values()))

    def _enqueue_superseded(self, path: Path, pending: PendingFile, successor: PendingFile | None) -> None:
        """Handles a file that was replaced by `successor`, or deleted, before its debounce time elapsed."""
        if pending.debounce_s == DEBOUNCE_S:  # the end marker shows that it was complete
            self._enqueue(path, pending, "")
            return
        is_in_place = successor is not None and successor.stat.inode == pending.stat.inode
        is_same_size = successor is not None and successor.stat.size == pending.stat.size
        if is_in_place and is_same_size and pending.unchanged_s < DEBOUNCE_S:
            return  # an intermediate state of an in-place overwrite
        if pending.debounce_s is not None:
            may_be_partial = is_in_place or pending.debounce_s == INCOMPLETE_FILE_TIMEOUT_S
            self._enqueue(path, pending, _PARTIAL_WRITE_CAUSE if may_be_partial else "")
        elif not _has_temporary_suffix(path):
            self._enqueue(path, pending, _MISSED_FILE_CAUSE)

    def _enqueue(self, path: Path, pending: PendingFile, cause: str) -> None:
        version = pending.version
        self._processed[path] = version
        self._add_recent_path(path)
        self.ready.append(ReadyFile(path, version, pending.seen_s, pending.content, cause, pending.is_backlog))

    def _add_recent_path(self, path: Path) -> None:
        if path not in self._recent_paths:
            self._recent_paths.append(path)

    def _get_last_version(self, path: Path) -> ProcessedFile | None:
        return self._processed.get(path) or self._get_logged_version(path)


def _has_temporary_suffix(path: Path) -> bool:
    return path.suffix.lower() in _TEMPORARY_SUFFIXES


def _read_snapshot(path: Path, now_s: float) -> PendingFile | None:
    """Returns the current content or read error of a file, or None if it does not exist."""
    stat = get_file_stat(path)
    if stat is None:
        return None
    content = b""
    read_error = ""
    try:
        content = read_file(path)
    except InputError as error:
        if get_file_stat(path) is None:
            return None
        read_error = str(error).removeprefix(f"{path}: ")
    return PendingFile(stat=stat, content=content, read_error=read_error, seen_s=time.time(), buffered_s=now_s)
