"""Computes losses and detections for a split in inference mode, for validation and hard example mining."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from tqdm import tqdm

from tfds_thz.logs import get_logger
from thz_jax.data.prefetch import prefetch_map
from thz_jax.data.scans import ScanSet
from thz_jax.detectors.interface import Detector, Losses, Variables, compute_eval_losses, detect_objects
from thz_jax.devices import distributed
from thz_jax.devices.batched_inference import BatchedPmap, replicate_variables, to_scan_detections
from thz_jax.metrics.detections import Detections
from thz_jax.structures.batch import Batch, ScoredBoxes

logger = get_logger(__name__)


class EvalOutput(NamedTuple):
    """The loss terms of one scan, and its detections in scan pixels."""

    loss_terms: dict[str, float]
    detections: Detections


def compute_losses_and_detections(detector: Detector, variables: Variables, batch: Batch) -> tuple[Losses, ScoredBoxes]:
    """Returns the per-image loss terms, each [B], and the detections without TTA, from a single forward pass.

    XLA's common subexpression elimination merges two forward passes only if the network has no loops or branches, so
    the detector's forward methods are memoized during tracing.
    """
    cache: dict[Any, tuple[Any, Any]] = {}

    def memoize_forward_pass(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        is_submodule = bool(context.module.path)
        if is_submodule or context.method_name not in ("make_tta_input", "__call__"):
            return method(*args, **kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        leaf_keys = (leaf if isinstance(leaf, int | float) else (id(leaf),) for leaf in leaves)
        key = (context.method_name, structure, *leaf_keys)
        if key not in cache:
            # The cache references the leaves, so that their ids are not reused by other arrays.
            cache[key] = (method(*args, **kwargs), leaves)
        return cache[key][0]

    with nn.intercept_methods(memoize_forward_pass):
        losses = compute_eval_losses(detector, variables, batch)
        detections = detect_objects(detector, variables, batch.images, fast=True)[0]
    return losses, detections


class EvalLoop:
    """Maps `compute_losses_and_detections` over scans, sharded across devices and processes.

    Args:
      detector: the network.
      canvas_hw: the input size to which scans are resized and padded.
      thread_count: the number of threads that load scans.
    """

    def __init__(self, detector: Detector, canvas_hw: tuple[int, int], thread_count: int = 0) -> None:
        self._thread_count = thread_count
        self._batched_pmap = BatchedPmap(partial(compute_losses_and_detections, detector), canvas_hw)

    def __call__(
        self, variables: Variables, scans: ScanSet, description: str, indices: Sequence[int] = ()
    ) -> Iterable[EvalOutput]:
        """Returns one output per scan, in order. Every process must call this method.

        Args:
          variables: the detector's variables.
          scans: the split.
          description: the label of the progress bar.
          indices: the scans to evaluate. The default is all.
        """
        scan_indices = indices or range(len(scans))

        def evaluate_shard(positions: Sequence[int]) -> Iterator[EvalOutput]:
            shard_indices = [scan_indices[position] for position in positions]
            with contextlib.closing(prefetch_map(scans.__getitem__, shard_indices, self._thread_count)) as examples:
                outputs = tqdm(
                    self._batched_pmap(replicate_variables(variables), examples),
                    desc=description,
                    total=len(shard_indices),
                    unit="scan",
                    leave=False,
                    disable=None if logger.isEnabledFor(logging.INFO) else True,  # None: show only on a terminal
                )
                for index, (losses, scored_boxes) in zip(shard_indices, outputs, strict=True):
                    yield EvalOutput(
                        loss_terms={name: float(value) for name, value in losses.items()},
                        detections=to_scan_detections(scored_boxes, scans.records[index].size_hw),
                    )

        return distributed.map_across_processes(evaluate_shard, len(scan_indices))
