"""Captures the feature maps of a detector's backbone during a forward pass."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from tfds_thz.errors import InputError


def capture_feature_maps[OutputT](
    detector: nn.Module, forward: Callable[[], OutputT], image_height: int
) -> tuple[OutputT, dict[int, Array]]:
    """Runs `forward`, and captures the output of its first call of the submodule `backbone`.

    Args:
      detector: The bound module that owns the backbone.
      forward: Runs `detector`.
      image_height: Height of the input, from which levels are inferred if the backbone returns an array or a sequence.

    Returns:
      The result of `forward`, and the feature maps [B, h, w, C] by level.

    Raises:
      InputError: If `forward` calls no backbone, or the backbone returns anything other than feature maps.
    """
    backbone_path = (*detector.path, "backbone")
    is_captured = False
    backbone_output: Any = None

    def capture_first_call(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal is_captured, backbone_output
        module = context.module
        if is_captured or context.method_name != "__call__" or module.scope is None or module.path != backbone_path:
            return method(*args, **kwargs)
        is_captured = True  # before the call, because `super().__call__` is also intercepted
        backbone_output = method(*args, **kwargs)
        return backbone_output

    with nn.intercept_methods(capture_first_call):
        output = forward()
    arrays = jax.tree.leaves(backbone_output)
    if not arrays or any(getattr(array, "ndim", None) != 4 for array in arrays):
        raise InputError(
            f"{type(detector).__name__} calls no submodule named `backbone` that returns feature maps [B, H, W, C]. "
            "Give its backbone that name, or override Detector.extract_features."
        )
    if isinstance(backbone_output, Mapping):
        return output, dict(backbone_output)
    return output, {round(math.log2(image_height / array.shape[1])): array for array in arrays}
