"""The feature pyramid network (FPN) of RetinaNet."""

from functools import partial

import flax.linen as nn
from jax import Array

from thz_jax.nets.layers import Conv, upsample_like


class FeaturePyramid(nn.Module):
    """Merges backbone feature maps top-down. Levels above the backbone's are strided convolutions of its last map.

    Attributes:
      width: Channel count of every output.
      min_level: First output level.
      max_level: Last output level, inclusive.
    """

    width: int
    min_level: int
    max_level: int

    @nn.compact
    def __call__(self, feature_maps: dict[int, Array]) -> dict[int, Array]:
        """Maps {level: [B, H, W, C]} to {level: [B, H, W, width]}, in ascending order of level."""
        conv = partial(Conv, self.width, bias=0.0, kernel_init=nn.initializers.glorot_uniform())
        top_level = max(feature_maps)
        pyramid = {}
        top_down = None
        for level in range(top_level, self.min_level - 1, -1):
            lateral = conv(kernel=1, name=f"lateral{level}")(feature_maps[level])
            top_down = lateral if top_down is None else lateral + upsample_like(top_down, lateral)
            if level <= self.max_level:
                pyramid[level] = conv(name=f"p{level}")(top_down)
        for level in range(top_level + 1, self.max_level + 1):
            x = feature_maps[top_level] if level == top_level + 1 else nn.relu(pyramid[level - 1])
            pyramid[level] = conv(stride=2, name=f"p{level}")(x)
        return dict(sorted(pyramid.items()))
