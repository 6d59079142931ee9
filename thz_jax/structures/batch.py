"""The fixed-shape arrays that pass between the input pipeline and the detectors.

B is the batch size, H and W the image size, M the padded number of objects, and K the padded number of detections.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any
"""A NumPy array on the host, or a JAX array on the device."""
PADDING = -1
"""The label of a row of `Targets` that holds no object."""
IGNORED = -2
"""The label of a box that a crop truncated. The loss treats it as neither foreground nor background."""


class Images(NamedTuple):
    """A batch of network inputs."""

    pixels: Array
    """[B, H, W] uint8."""
    to_scan: Array
    """[B, 2, 3]: the affine matrix from (x, y, 1) in `pixels` to normalized (0 to 1) coordinates of the scan."""


class Targets(NamedTuple):
    """The ground-truth objects of a batch."""

    boxes_xyxy: Array
    """[B, M, 4], in the pixel coordinates of `Images`."""
    labels: Array
    """[B, M]: a class index, `PADDING` or `IGNORED`."""

    @property
    def valid(self) -> Array:
        """[B, M] bool: the rows that hold an object."""
        return self.labels >= 0

    @property
    def ignored(self) -> Array:
        """[B, M] bool: the rows with the label `IGNORED`."""
        return self.labels == IGNORED


class Batch(NamedTuple):
    """Images with their ground truth."""

    images: Images
    targets: Targets


class ScoredBoxes(NamedTuple):
    """The detections of a batch."""

    boxes_xyxy: Array
    """[B, K, 4]."""
    scores: Array
    """[B, K]. Padding rows have the score 0."""
    labels: Array
    """[B, K]: class indices."""


def stack_examples(examples: Sequence[Any]) -> Any:
    """Stacks pytrees of the same structure along a new leading batch axis."""
    import jax  # the worker processes that preprocess scans import this module, and must not import JAX

    return jax.tree.map(lambda *leaves: np.stack(leaves), *examples)
