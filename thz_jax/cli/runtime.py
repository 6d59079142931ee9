"""Process-wide set-up for the commands. Importing the library changes none of these settings."""

import logging
import threading
from pathlib import Path

import wrapt
from tqdm import tqdm

from tfds_thz.errors import escape_unencodable_output
from tfds_thz.files.remote import get_cache_directory
from tfds_thz.logs import always_log_to_terminal


def set_up_output() -> None:
    """Configures stdout, logging and progress bars. Does not import JAX."""
    escape_unencodable_output()
    always_log_to_terminal()
    # tqdm's default lock starts multiprocessing's resource tracker, which outlives an interrupted command and then
    # warns about a leaked semaphore.
    tqdm.set_lock(threading.RLock())
    # TFDS and Orbax log warnings during normal operation, and a traceback for errors that they also raise.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    wrapt.register_post_import_hook(lambda tfds: tfds.disable_progress_bar(), "tensorflow_datasets")


def set_up_process() -> None:
    """Calls `set_up_output` and enables JAX's persistent compilation cache, unless the user has configured one.

    If a cache entry is corrupt, JAX warns and recompiles the program. It does not replace the entry.
    """
    import jax  # imported here, because evaluating a detections file needs only `set_up_output`

    set_up_output()
    # In a distributed job only process 0 writes the cache. A cache hit on that process alone can deadlock the others.
    if not jax.config.values["jax_compilation_cache_dir"] and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))


def get_trace_cache_directory() -> Path | None:
    """Returns the trace cache's directory inside JAX's compilation cache, or None if that is disabled or remote."""
    import jax

    cache_directory = jax.config.values["jax_compilation_cache_dir"]
    if not cache_directory or "://" in cache_directory or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return Path(cache_directory, "thz_traces")
