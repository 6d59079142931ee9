"""Collective operations for a multi-process job. In a single process, each reduces to a plain call.

All processes must call these functions in the same order. No shared file system is required.
"""

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tfds_thz.errors import InputError
from thz_jax.devices.shutdown import PENDING_WRITES

_MAX_CHUNK_BYTES = 2**24
_MIN_CHUNK_BYTES = 2**10


def initialize_distributed(coordinator: str | None, process_count: int | None, process_id: int | None) -> None:
    """Connects this process to a job. Arguments that are None are detected on a TPU pod, Slurm or Open MPI.

    Args:
      coordinator: `host:port` of process 0.
      process_count: the number of processes in the job.
      process_id: the index of this process.
    """
    # JAX's preemption service would intercept SIGTERM, which the training loop needs in order to save a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    # Disables the exit watchdog: if one process exited early, JAX would abort the process that writes the checkpoint.
    PENDING_WRITES.add("job")
    try:
        jax.distributed.initialize(coordinator, process_count, process_id)
    except ValueError as error:
        raise InputError(
            f"cannot initialize the distributed job: {error} Outside a TPU pod, Slurm or Open MPI, "
            "pass --coordinator, --processes and --process-id."
        ) from None


def is_primary() -> bool:
    """Returns whether this is process 0, the only one that reads and writes the run directory."""
    return jax.process_index() == 0


def all_gather_object[T](value: T) -> list[T]:
    """Returns the picklable `value` of every process, ordered by process index."""
    if jax.process_count() == 1:
        return [value]
    payload = np.frombuffer(pickle.dumps(value), np.uint8)
    # The size is sent as a quotient and a remainder, because it can exceed int32.
    sizes = multihost_utils.process_allgather(np.array(divmod(len(payload), _MAX_CHUNK_BYTES))).tolist()
    max_bytes = max(chunk_count * _MAX_CHUNK_BYTES + remainder for chunk_count, remainder in sizes)
    # Chunk sizes are powers of two, because each distinct shape is compiled.
    chunk_bytes = min(_MAX_CHUNK_BYTES, max(_MIN_CHUNK_BYTES, 1 << max_bytes.bit_length()))
    padded_bytes = max_bytes + -max_bytes % chunk_bytes
    chunks = np.pad(payload, (0, padded_bytes - len(payload))).reshape(-1, chunk_bytes)
    payloads = np.concatenate([multihost_utils.process_allgather(chunk) for chunk in chunks], axis=1)
    return [pickle.loads(row.data) for row in payloads]


def run_on_all_processes[T](function: Callable[[], T]) -> list[T]:
    """Calls `function` in every process and returns all results, ordered by process index.

    An `InputError` or `OSError` in one process is raised in all, so that none blocks in a later collective.
    """
    local_result: Any
    try:
        local_result = function()
    except (InputError, OSError) as error:
        local_result = error
    results = all_gather_object(local_result)
    for result in results:
        if isinstance(result, InputError | OSError):
            raise result
    return results


def run_on_primary[T](function: Callable[[], T]) -> T:
    """Calls `function` in process 0 only, and broadcasts its result, `InputError` or `OSError` to all processes."""
    results: list[Any] = run_on_all_processes(function if is_primary() else lambda: None)
    return results[0]


def map_across_processes[T](function: Callable[[Sequence[int]], Iterable[T]], count: int) -> Iterable[T]:
    """Shards `range(count)` across the processes and gathers the results.

    Args:
      function: takes this process's indices and yields one result for each.
      count: the total number of indices.

    Returns:
      All `count` results in index order, in every process.
    """
    process_count = jax.process_count()
    if process_count == 1:
        return function(range(count))
    local_indices = range(jax.process_index(), count, process_count)
    shards = run_on_all_processes(lambda: list(function(local_indices)))
    return [shards[index % process_count][index // process_count] for index in range(count)]
