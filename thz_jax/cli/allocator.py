"""Restarts a command with glibc's malloc configured for huge pages and for retaining freed memory.

XLA's CPU backend allocates its scratch memory on every call, and glibc maps fresh pages for each allocation over 32 MB.
Measured on a 2 GHz Xeon, for a `compact_short` train step on 8 images of 880 × 335 pixels: these settings reduce the
page faults from 86,000 to 300, the system time from 0.30 s to 0.15 s, and the total CPU time by 6%. On that config's
small crops they gain nothing. glibc reads them only at start-up, so they require a restart.
"""

import os
import platform
import sys
from importlib.util import find_spec

_TUNABLES_VARIABLE = "GLIBC_TUNABLES"
TUNABLES = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**30}"
_ACCELERATOR_PACKAGES = ("jax_plugins", "libtpu")


def get_allocator_environment() -> dict[str, str]:
    """Returns the variables to add to a new process's environment.

    The result is empty if `GLIBC_TUNABLES` is already set, the C library is not glibc, or JAX has an accelerator.
    """
    if _TUNABLES_VARIABLE in os.environ or platform.libc_ver()[0] != "glibc":
        return {}
    if any(find_spec(package) for package in _ACCELERATOR_PACKAGES):
        return {}
    return {_TUNABLES_VARIABLE: TUNABLES}


def restart_with_huge_pages() -> None:
    """Re-executes the interpreter with `get_allocator_environment()`, unless that is empty. Call it before any work."""
    if environment := get_allocator_environment():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | environment)
