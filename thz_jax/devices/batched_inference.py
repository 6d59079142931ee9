"""Batched inference with `jax.pmap` on all local devices."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tfds_thz.errors import InputError
from thz_jax.metrics.detections import Detections
from thz_jax.structures.batch import ScoredBoxes, stack_examples

_AXIS_NAME = "devices"
_SMALL_BATCH_SIZES = (1, 4, 16)
"""Per-device batch sizes for inputs that are too few to fill a full batch."""
_BOX_STEPS_PER_PX = 64
_CPU_COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
"""XLA uses only half of an AVX-512 register by default. Other CPUs ignore this."""


def choose_per_device_batch_size(canvas_hw: tuple[int, int]) -> int:
    """Returns the inference batch size of one device for the input size `canvas_hw`.

    A CPU is fastest while the feature maps fit in its cache. An accelerator needs a large batch to be saturated.
    """
    is_cpu = jax.default_backend() == "cpu"
    max_batch_px = 300_000 if is_cpu else 10_000_000
    max_batch_size = 8 if is_cpu else 32
    return max(1, min(max_batch_size, max_batch_px // (canvas_hw[0] * canvas_hw[1])))


def replicate_variables(variables: Any) -> Any:
    """Replicates a pytree on all local devices, with the sharding that `pmap` accepts without another transfer.

    Arrays that are already on a device are not copied through the host.
    """
    replicated = NamedSharding(Mesh(np.array(jax.local_devices()), (_AXIS_NAME,)), PartitionSpec())
    local_variables = jax.tree.map(
        lambda leaf: leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf, variables
    )
    return jax.device_put(local_variables, replicated)


class BatchedPmap:
    """Applies `function(variables, batch)` to a stream of examples, in padded batches on all local devices.

    Attributes:
      batch_sizes: the total batch sizes in ascending order. Each is compiled at its first use.
    """

    def __init__(self, function: Callable[[Any, Any], Any], canvas_hw: tuple[int, int]) -> None:
        self._pmapped_function: Callable[[Any, Any], Any] = jax.pmap(
            function, axis_name=_AXIS_NAME, in_axes=(None, 0), devices=jax.local_devices()
        )
        self._device_count = jax.local_device_count()
        if jax.default_backend() == "cpu" and jax.device_count() == 1:  # `pmap` takes no compiler options
            self._pmapped_function = jax.jit(self._pmapped_function, compiler_options=_CPU_COMPILER_OPTIONS)
        full_size = choose_per_device_batch_size(canvas_hw)
        per_device_sizes = [*(size for size in _SMALL_BATCH_SIZES if size < full_size), full_size]
        self.batch_sizes = [self._device_count * size for size in per_device_sizes]

    def __call__(self, replicated_variables: Any, examples: Iterable[Any]) -> Iterator[Any]:
        """Yields one output for each example, in order. The next batch runs while the caller consumes this one.

        Args:
          replicated_variables: the result of `replicate_variables`.
          examples: pytrees of NumPy arrays without a batch axis. The outputs have none either.
        """
        batch_size = 0
        previous_outputs: Iterable[Any] = ()
        for chunk in itertools.batched(examples, self.batch_sizes[-1]):
            # The first chunk fixes the batch size, because padding the last one is cheaper than compiling for it.
            batch_size = batch_size or min(size for size in self.batch_sizes if size >= len(chunk))
            padding = chunk[-1:] * (batch_size - len(chunk))
            batch = jax.tree.map(self._add_device_axis, stack_examples(chunk + padding))
            outputs = self._pmapped_function(replicated_variables, batch)
            yield from previous_outputs
            previous_outputs = _unbatch_outputs(outputs, len(chunk))
        yield from previous_outputs

    def warm_up(self, replicated_variables: Any, example: Any) -> None:
        """Compiles the function for all batch sizes, with the shapes of `example`."""
        for batch_size in self.batch_sizes:
            list(self(replicated_variables, [example] * batch_size))

    def _add_device_axis(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self._device_count, -1, *array.shape[1:])


def _unbatch_outputs(outputs: Any, example_count: int) -> Iterator[Any]:
    """Yields the first `example_count` examples of a pytree of [devices, per-device batch, ...] arrays."""
    leaves, treedef = jax.tree.flatten(jax.device_get(outputs))
    merged_leaves = [leaf.reshape(-1, *leaf.shape[2:]) for leaf in leaves]
    for example_leaves in itertools.islice(zip(*merged_leaves, strict=True), example_count):
        yield jax.tree.unflatten(treedef, example_leaves)


def to_scan_detections(scored_boxes: ScoredBoxes, size_hw: tuple[int, ...]) -> Detections:
    """Converts one image's network output to detections in pixels, without the padding rows.

    Coordinates are rounded to 1/64 pixel, so that x + width in a COCO file equals x2 exactly.

    Args:
      scored_boxes: boxes [K, 4] in normalized (0 to 1) coordinates, scores [K] and labels [K].
      size_hw: the size of the scan in pixels.

    Raises:
      InputError: a score or coordinate is NaN.
    """
    if np.isnan(scored_boxes.scores).any() or np.isnan(scored_boxes.boxes_xyxy).any():
        raise InputError("the model's outputs contain NaN: its weights are corrupt, or training diverged")
    is_valid = scored_boxes.scores > 0
    boxes_xyxy = scored_boxes.boxes_xyxy[is_valid].astype(float) * np.tile(size_hw[::-1], 2)
    boxes_xyxy = np.rint(boxes_xyxy * _BOX_STEPS_PER_PX) / _BOX_STEPS_PER_PX
    scores = scored_boxes.scores[is_valid].astype(float).round(6)
    return Detections.from_unsorted(boxes_xyxy, scores, scored_boxes.labels[is_valid])
