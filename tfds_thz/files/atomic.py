"""Atomic file writes, and JSON parsing and formatting."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tfds_thz.limits import MAX_NESTING

_RETRY_DELAYS_S = (0.01, 0.05, 0.2, 0.5, 1.0)


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yields a binary stream to a temporary file, which replaces `path` if the block exits without an exception.

    Missing parent directories are created. An `OSError` names `path`, not the temporary file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name[:40]}.{os.getpid()}.{threading.get_native_id()}.partial")
    try:
        with temporary_path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        replace_file(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) if error.errno else error from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes | str) -> None:
    """Writes `content` to `path` atomically. A string is encoded as UTF-8."""
    with open_atomic(path) as stream:
        stream.write(to_bytes(content))


def to_bytes(content: bytes | str) -> bytes:
    """Encodes a string as UTF-8, escaping lone surrogates. Returns bytes unchanged."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def replace_file(source: Path, target: Path) -> None:
    """Calls `os.replace`, and retries for about two seconds after a `PermissionError`.

    On Windows the call fails while another program, such as a virus scanner, briefly has either file open.
    """
    for delay_s in _RETRY_DELAYS_S:
        with contextlib.suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(delay_s)
    try:
        os.replace(source, target)
    except PermissionError as error:
        message = f"{error.strerror}. If another program has the file open, close it there"
        raise PermissionError(error.errno, message, str(source)) from None


def parse_json(content: bytes | str) -> Any:
    """Parses JSON of bounded depth, which cannot overflow the stack here or in the code that processes it.

    Raises:
      ValueError: `content` is not valid JSON, or has more than `MAX_NESTING` levels.
    """
    with contextlib.suppress(RecursionError):
        document = json.loads(content)
        nodes = [document]
        for _ in range(MAX_NESTING):
            containers = (node for node in nodes if isinstance(node, dict | list))
            nodes = [child for node in containers for child in (node.values() if isinstance(node, dict) else node)]
            if not nodes:
                return document
    raise ValueError(f"the JSON is nested too deeply (the limit is {MAX_NESTING} levels)")


def format_json(value: Any, indent: int | None = 1) -> str:
    """Returns `value` as JSON text with a trailing newline. Raises `ValueError` for NaN and infinity."""
    return json.dumps(value, indent=indent, allow_nan=False) + "\n"


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Writes `format_json(value, indent)` to `path` atomically."""
    write_atomic(path, format_json(value, indent))
