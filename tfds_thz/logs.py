"""The loggers through which `thz_jax` and `tfds_thz` report.

By default, records of level INFO and above are written to the terminal as plain lines: results to stdout, all else to
stderr. Once the caller adds a handler to the root logger or to a package's logger, only that handler gets them.

    logging.getLogger("thz_jax").setLevel(logging.WARNING)  # no progress lines, progress bars or reports
"""

import contextlib
import io
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm

RESULT = {"is_result": True}
"""Pass as `logger.info(summary, extra=RESULT)` for text that belongs on stdout, such as a table of metrics."""

_ROOT_PLACEHOLDER = logging.NullHandler()
"""absl calls `logging.basicConfig()` if the root logger has no handler. This one prevents that while it is attached."""


class _TerminalHandler(logging.Handler):
    """Writes a record above any progress bar, unless another handler receives it."""

    is_forced = False
    """Write the record even then. See `always_log_to_terminal`."""

    def emit(self, record: logging.LogRecord) -> None:
        if not self.is_forced and self._has_other_handler(record):
            return
        stream = sys.stdout if getattr(record, "is_result", False) else sys.stderr
        tqdm.write(self.format(record), file=stream)
        stream.flush()

    def _has_other_handler(self, record: logging.LogRecord) -> bool:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            if any(handler not in (self, _ROOT_PLACEHOLDER) for handler in logger.handlers):
                return True
            logger = logger.parent if logger.propagate else None
        return False


_HANDLER = _TerminalHandler()
for _package in ("thz_jax", "tfds_thz"):
    _logger = logging.getLogger(_package)
    _logger.addHandler(_HANDLER)
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)


def get_logger(module_name: str) -> logging.Logger:
    """Returns the logger of a module. Importing this function installs the default handler."""
    return logging.getLogger(module_name)


def always_log_to_terminal() -> None:
    """Writes records to the terminal even if a library, such as absl, adds a root handler. For commands only."""
    _HANDLER.is_forced = True
    for package in ("thz_jax", "tfds_thz"):
        logging.getLogger(package).propagate = False


@contextlib.contextmanager
def suppress_library_logs(suppress_stdout: bool = False) -> Iterator[None]:
    """Silences absl, through which TFDS and Orbax log their normal operation, and restores its level afterwards.

    Args:
      suppress_stdout: also discard what is printed within the block, as TFDS does while it prepares a dataset.
    """
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    needs_placeholder = not logging.root.handlers
    if needs_placeholder:
        logging.root.addHandler(_ROOT_PLACEHOLDER)
    try:
        with contextlib.redirect_stdout(io.StringIO()) if suppress_stdout else contextlib.nullcontext():
            yield
    finally:
        logger.setLevel(level)
        if needs_placeholder:
            logging.root.removeHandler(_ROOT_PLACEHOLDER)
