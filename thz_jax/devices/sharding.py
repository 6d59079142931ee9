"""Data-parallel sharding of training batches, and their division into microbatches for gradient accumulation."""

import contextlib
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tfds_thz.errors import InputError

_MAX_CPU_MICROBATCH_PX = 600_000
"""Two scans of the public dataset, for which ResNet-50 with P2–P7 needs well under 16 GiB."""
_ACCELERATOR_BYTES_PER_PX = 4000
"""The approximate training memory of that network for each input pixel."""


def choose_microbatch_count(batch_size: int, image_px: int) -> int:
    """Returns the smallest divisor of `batch_size` for which a microbatch is estimated to fit in device memory.

    Args:
      batch_size: the global batch size.
      image_px: height × width of one training image.
    """
    if jax.default_backend() == "cpu":
        shard_count = jax.process_count()
        max_shard_px: float = _MAX_CPU_MICROBATCH_PX
    else:
        shard_count = jax.device_count()
        memory_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
        max_shard_px = memory_bytes / _ACCELERATOR_BYTES_PER_PX
    divisors = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
    feasible_sizes = [size for size in divisors if size * image_px <= max_shard_px * shard_count or size <= shard_count]
    return batch_size // max(feasible_sizes)


@contextlib.contextmanager
def wrap_out_of_memory_errors() -> Iterator[None]:
    """Converts XLA's RESOURCE_EXHAUSTED error to an `InputError` that names the config fields to change."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(
            "the device ran out of memory; the last checkpoint is kept. Stop other programs that use the device, use "
            "more microbatches with --config.train.accumulate=2 (or 4, 8), or lower train.batch_size."
        ) from None


class DataParallelSharding:
    """Replicates the train state on all devices and shards each microbatch evenly across them.

    Attributes:
      microbatch_count: the number of gradient accumulation steps in a batch.
      devices: the devices in use. Their number is the greatest common divisor of microbatch size and device count.
      local_rows: the indices within a global batch that this process loads.
      replicated: the sharding of the train state.
    """

    def __init__(self, batch_size: int, microbatch_count: int) -> None:
        self.microbatch_count = microbatch_count
        microbatch_size = batch_size // microbatch_count
        used_device_count = math.gcd(microbatch_size, jax.device_count())
        if jax.process_count() > 1 and used_device_count < jax.device_count():
            raise InputError(
                f"the microbatch size train.batch_size / train.accumulate = {microbatch_size} must be a multiple of "
                f"the device count, {jax.device_count()}, in a multi-process job"
            )
        self.devices = sorted(jax.devices(), key=lambda device: device.process_index)[:used_device_count]
        process_indices = [device.process_index for device in self.devices]
        process_by_row = np.tile(np.repeat(process_indices, microbatch_size // used_device_count), microbatch_count)
        self.local_rows: list[int] = np.flatnonzero(process_by_row == jax.process_index()).tolist()
        mesh = Mesh(np.array(self.devices), ("data",))
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self._batch_sharding = NamedSharding(mesh, PartitionSpec("data"))

    def describe_devices(self) -> str:
        """Returns the number and kind of the devices in use, such as "4 × cpu"."""
        description = f"{len(self.devices)} × {self.devices[0].device_kind}"
        if len(self.devices) == jax.device_count():
            return description
        return f"{description} of {jax.device_count()} (the batch must divide evenly among devices)"

    def replicate_state(self, state: Any) -> Any:
        """Copies a pytree, which must be equal in all processes, to every device in use."""
        return jax.make_array_from_process_local_data(self.replicated, jax.tree.map(np.array, state))

    def shard_batch[T](self, batch: T) -> list[T]:
        """Splits a batch into microbatches and transfers them asynchronously, overlapping the previous steps.

        Args:
          batch: a pytree of host arrays with the leading dimension `len(local_rows)`.

        Returns:
          `microbatch_count` pytrees of global arrays, sharded along the leading dimension.
        """
        local_size = len(self.local_rows) // self.microbatch_count
        row_slices = [slice(index * local_size, (index + 1) * local_size) for index in range(self.microbatch_count)]
        microbatches = [jax.tree.map(itemgetter(row_slice), batch) for row_slice in row_slices]
        return jax.make_array_from_process_local_data(self._batch_sharding, microbatches)
