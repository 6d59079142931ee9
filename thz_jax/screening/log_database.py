"""The SQLite connection of the screening log: transactions, checkpoints, and the detection of a moved file.

SQLite writes through its open descriptors, and pairs a database with its write-ahead log (WAL) by name. Commits to a
file that was moved, replaced or deleted therefore succeed, but are lost at the next start.
"""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from tfds_thz.errors import InputError
from tfds_thz.logs import get_logger

logger = get_logger(__name__)

DEFAULT_BUSY_TIMEOUT_S = 30.0


class CorruptLogError(InputError):
    """Raised when SQLite cannot parse the log's file."""


LOG_ERRORS = (OSError, CorruptLogError)
"""The exceptions by which the log reports a failure of its file."""


class _FileStat(NamedTuple):
    identity: tuple[int, int]
    """The device and the inode."""
    content_version: tuple[int, int]
    """The size, and the modification time in nanoseconds."""


class LogDatabase:
    """A thread-safe connection to the database at `path`.

    Args:
      path: the main file. A writer creates it if it does not exist.
      read_only: open an existing file without write access. Such a connection never blocks the writer.
      busy_timeout_s: how long to wait for another process's lock.

    Attributes:
      write_error: why the last write failed, or "" if it succeeded.
    """

    def __init__(self, path: Path, *, read_only: bool = False, busy_timeout_s: float = DEFAULT_BUSY_TIMEOUT_S) -> None:
        self.path = path
        self.write_error = ""
        self._read_only = read_only
        self._busy_timeout_s = busy_timeout_s
        self._lock = threading.RLock()
        self._absolute_path = path.absolute()
        self._wal_path = Path(f"{path.resolve()}-wal")
        self._identity_by_path: dict[Path, tuple[int, int]] = {}  # empty unless this is an open writer
        self._content_version: tuple[int, int] | None = None
        self._is_overwritten = False
        self._checkpointed_change_count: int | None = None
        self._checkpointed_screening_id: str | None = None
        if not read_only:
            self._check_no_orphaned_wal()
            path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock_and_wrap_errors():
            self._connection = sqlite3.connect(
                f"{self._absolute_path.as_uri()}?mode=ro" if read_only else path,
                uri=read_only,
                timeout=busy_timeout_s,
                isolation_level=None,
                check_same_thread=False,
            )
        try:
            if not read_only:
                with self.transaction():
                    self._initialize_schema()
                self.execute_sql("PRAGMA journal_mode = WAL")  # readers never block the write of a verdict
                self.execute_sql("PRAGMA synchronous = FULL")  # a commit survives a power failure
            self.execute_sql("SELECT 1 FROM sqlite_master")  # opens the WAL now, while its name is still valid
            if not read_only:
                stats = {file: _stat_file(file) for file in (self._absolute_path, self._wal_path)}
                self._identity_by_path = {file: stat.identity for file, stat in stats.items() if stat}
                self.checkpoint()
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        """Closes the connection. A writer first copies the WAL into the main file, also if that was moved."""
        with self._lock:
            try:
                if self._identity_by_path and not self.checkpoint(wait=True):
                    logger.warning(f"The latest rows are in {self._wal_path}. Keep that file with {self.path}.")
            except LOG_ERRORS as error:
                logger.warning(f"The latest rows may be in {self._wal_path} only: {error}")
            finally:
                self._identity_by_path = {}
                self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def execute_sql(self, sql: str, *parameters: Any) -> list[Any]:
        """Executes one statement and returns its rows. Lone surrogates, as in undecodable file names, are escaped."""
        escaped_parameters = [
            value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
            for value in parameters
        ]
        with self._lock_and_wrap_errors():
            return self._connection.execute(sql, escaped_parameters).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Runs the block on one snapshot, and commits its writes atomically. A nested block joins the outer one.

        Raises:
          OSError: if the commit fails, or the file is no longer at `path`.
        """
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            change_count = self._connection.total_changes
            try:
                self._detect_overwrite()
                self._raise_if_file_changed()
                with self._lock_and_wrap_errors(), self._connection:  # commits, or rolls back on an exception
                    self._connection.execute("BEGIN" if self._read_only else "BEGIN IMMEDIATE")
                    yield
                self._record_content_version()  # a commit can run an automatic checkpoint
                self._raise_if_file_changed()
            except LOG_ERRORS as error:
                self.write_error = str(error)
                raise
            if self._connection.total_changes != change_count:
                self.write_error = ""

    def checkpoint(self, *, wait: bool = False) -> bool:
        """Moves this connection's commits from the WAL to the main file, which then holds the whole log.

        Args:
          wait: wait for the readers of an older snapshot, for up to the busy timeout.

        Returns:
          False if a reader prevented it, or if the main file was overwritten.
        """
        with self._lock:
            self._detect_overwrite()
            if self._is_overwritten:
                return False
            if self._connection.total_changes == self._checkpointed_change_count:
                return True
            last_id_rows = self.execute_sql("SELECT id FROM screenings ORDER BY number DESC LIMIT 1")
            self._set_busy_timeout(self._busy_timeout_s if wait else 0)
            try:
                # TRUNCATE leaves no frame that SQLite could later apply to another file of the same name.
                ((is_busy, _, _),) = self.execute_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                self._set_busy_timeout(self._busy_timeout_s)
                self._record_content_version()
            if not is_busy:
                self._checkpointed_change_count = self._connection.total_changes
                self._checkpointed_screening_id = last_id_rows[0][0] if last_id_rows else None
            return not is_busy

    def find_file_error(self) -> str:
        """Returns why the writer's file is no longer the one at `path`, or "". This takes no lock."""
        if self._is_overwritten:
            return f"the log {self.path} was overwritten while it was open"
        for file, identity in self._identity_by_path.items():
            stat = _stat_file(file)
            if stat is None or stat.identity != identity:
                return f"the log file {file} was {'replaced' if stat else 'moved or deleted'} while it was open"
        return ""

    def _initialize_schema(self) -> None:
        """Validates and creates the tables. A writer calls it once, within a transaction."""
        raise NotImplementedError

    def _check_no_orphaned_wal(self) -> None:
        """Raises `InputError` if creating the main file would make SQLite discard the rows in an existing WAL."""
        if not self.path.exists() and self._wal_path.exists() and self._wal_path.stat().st_size:
            raise InputError(
                f"{self.path} does not exist, but {self._wal_path} holds its latest rows. "
                "Move the log back, or move that file next to it under the log's name with the suffix -wal."
            )

    def _raise_if_file_changed(self) -> None:
        if file_error := self.find_file_error():
            raise OSError(file_error)

    def _record_content_version(self) -> None:
        if stat := _stat_file(self._absolute_path):
            self._content_version = stat.content_version

    def _detect_overwrite(self) -> None:
        """Detects a copy over the main file or its truncation, which keep the inode.

        Another process's checkpoint also modifies the file, but it keeps the last checkpointed screening.
        """
        stat = _stat_file(self._absolute_path) if self._identity_by_path else None
        if stat is None or stat.identity != self._identity_by_path.get(self._absolute_path):
            return
        if self._content_version not in (None, stat.content_version):
            self._is_overwritten = not _has_screening(self._absolute_path, self._checkpointed_screening_id)
        if not self._is_overwritten:
            self._content_version = stat.content_version

    def _set_busy_timeout(self, timeout_s: float) -> None:
        self.execute_sql(f"PRAGMA busy_timeout = {round(timeout_s * 1000)}")

    @contextlib.contextmanager
    def _lock_and_wrap_errors(self) -> Iterator[None]:
        """Holds the lock, and converts SQLite's errors for a corrupt file or a failed disk operation."""
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            if type(error) is sqlite3.DatabaseError:
                raise CorruptLogError(f"{self.path} is not a log of thz-jax, or is corrupt: {error}") from None
            if isinstance(error, sqlite3.OperationalError):
                raise OSError(f"the log {self.path} cannot be used: {error}") from None
            raise


def _stat_file(path: Path) -> _FileStat | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return _FileStat(identity=(stat.st_dev, stat.st_ino), content_version=(stat.st_size, stat.st_mtime_ns))


def _has_screening(path: Path, screening_id: str | None) -> bool:
    """Returns whether the main file, without its WAL, is a log that contains `screening_id`, if that is given."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            rows = connection.execute("SELECT 1 FROM screenings WHERE id = ?", [screening_id]).fetchall()
    except sqlite3.DatabaseError:
        return False
    return bool(rows) or screening_id is None
