"""Errors in user input, and how a command reports them."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_INTERRUPTED_EXIT_CODE = 130


class InputError(ValueError):
    """An error that the user can fix, such as an invalid argument or a corrupt file. The message names the cause."""


class ErrorCollector:
    """Accumulates input errors, so that one validation pass reports all of them.

    Attributes:
      messages: the error messages so far.
      notes: non-fatal messages about input that was corrected or skipped.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.notes: list[str] = []

    def add_error(self, message: str) -> None:
        """Records an error without raising it."""
        self.messages.append(message)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Records an `InputError` that the block raises, instead of propagating it."""
        try:
            yield
        except InputError as error:
            self.add_error(str(error))

    def raise_if_errors(self, input_name: str) -> None:
        """Raises one `InputError` that lists all recorded errors of the input `input_name`, if there are any."""
        if self.messages:
            raise InputError("\n  ".join([f"{input_name} cannot be used:", *self.messages]))


def escape_unencodable_output() -> None:
    """Makes stdout escape the characters that its encoding cannot represent, instead of raising an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def exit_with_error(error: BaseException) -> NoReturn:
    """Exits with a message for an input or I/O error, and with code 130 for Ctrl-C. Re-raises any other as a bug."""
    if isinstance(error, InputError | OSError):
        sys.exit(f"error: {error}")
    if isinstance(error, KeyboardInterrupt):
        sys.exit(_INTERRUPTED_EXIT_CODE)
    raise error
