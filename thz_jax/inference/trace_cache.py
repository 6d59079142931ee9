"""Caches traced programs on disk, so that a later process skips tracing. JAX's own cache skips only compilation.

It saves about 30% of the CPU time of a repeated `thz predict --fast` on one scan: 3.1 s against 4.4 s on a 2-core x86
machine, with a warm compilation cache in both cases. To reproduce that, compare the second run of `predict --fast` in
scripts/benchmarks/commands.py with and without the call of `Model.enable_trace_cache` in `thz_jax.predict`.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax
import jax.export
from pydantic import BaseModel

from tfds_thz.files.atomic import write_atomic

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def is_builtin(settings: object) -> bool:
    """Returns whether `settings` refer only to code in this package. The cache key does not cover a plug-in's code."""
    if isinstance(settings, BaseModel):
        return type(settings).__module__.startswith("thz_jax.") and all(is_builtin(value) for _, value in settings)
    if isinstance(settings, tuple):
        return all(map(is_builtin, settings))
    return True


def cache_trace[T](function: Callable[..., T], settings_key: str, cache_directory: Path) -> Callable[..., T]:
    """Wraps `function`, so that its trace is loaded from `cache_directory` or else stored there.

    Args:
      function: takes pytrees of arrays. It may depend only on those, on `settings_key` and on the package's code.
        Named tuples in its result must be registered with `jax.export.register_namedtuple_serialization`.
      settings_key: identifies all values that `function` closes over.
      cache_directory: contains one file per trace.
    """

    def call_cached(*arguments: Any) -> T:
        leaves, tree_structure = jax.tree.flatten(arguments)
        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        entry_path = cache_directory / _compute_cache_key(settings_key, tree_structure, shapes)
        serialized = _read_cache_entry(entry_path)
        if not serialized:
            flat_function = jax.jit(lambda *arrays: function(*jax.tree.unflatten(tree_structure, arrays)))
            serialized = bytes(jax.export.export(flat_function)(*shapes).serialize())
            with contextlib.suppress(OSError):  # an unwritable cache only costs time
                write_atomic(entry_path, hashlib.sha256(serialized).digest() + serialized)
        # A cache miss also calls the deserialized program, so that later processes hit JAX's compilation cache.
        return jax.export.deserialize(bytearray(serialized)).call(*leaves)

    return call_cached


def _compute_cache_key(*key_parts: object) -> str:
    """Hashes `key_parts`, the devices, the library versions, JAX's configuration and the package's source code."""
    devices = [(device.platform, device.device_kind) for device in jax.local_devices()]
    environment = (jax.__version__, jax.lib.__version__, flax.__version__, sorted(jax.config.values.items()))
    digest = hashlib.sha256(repr((key_parts, devices, environment)).encode())
    for source_path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(source_path.read_bytes())
    return digest.hexdigest()


def _read_cache_entry(path: Path) -> bytes | None:
    """Returns the serialized program, or None if the entry is missing, unreadable or corrupt."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    serialized = entry[_CHECKSUM_BYTES:]
    return serialized if entry[:_CHECKSUM_BYTES] == hashlib.sha256(serialized).digest() else None
