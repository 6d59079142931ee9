"""A thread pool for file I/O, hashing and Pillow's codecs, all of which release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_MAX_THREADS = 8
"""With more threads, the Python code between those calls is limited by the GIL."""


def thread_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yields `function(item)` for each item, in order. An exception or Ctrl-C cancels the calls that are pending.

    All items are submitted at once, so `items` must be finite.
    """
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as executor:
        yield from executor.map(function, items)
