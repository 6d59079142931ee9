"""YOLO necks: the top-down path of YOLOv3, and the spatial pyramid pooling (SPP) and path aggregation (PAN) of YOLOv4.

Model files key these layers as `Unit_<index>` and `Alternating_<index>`, numbered in order of creation within their
parent. Both the prefixes and the order are part of the file format.
"""

import itertools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from thz_jax.nets.darknet import ConvNormAct
from thz_jax.nets.layers import upsample_like

_CONV_NAME = "Unit_{}"
_STACK_NAME = "Alternating_{}"


class ConvStack(nn.Module):
    """`depth` layers that alternate between 1 × 1 with `features` channels and 3 × 3 with `2 * features`."""

    features: int
    depth: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for index in range(self.depth):
            name = _CONV_NAME.format(index)
            if index % 2 == 0:
                x = ConvNormAct(self.features, kernel_size=1, name=name)(x, train)
            else:
                x = ConvNormAct(2 * self.features, kernel_size=3, name=name)(x, train)
        return x


def spatial_pyramid_pool(x: Array) -> Array:
    """Concatenates the 13 × 13, 9 × 9 and 5 × 5 max pools of `x` [B, H, W, C] and `x` itself, to [B, H, W, 4 * C]."""
    pooled = [x]
    for _ in range(3):
        x = nn.max_pool(x, window_shape=(5, 1), strides=(1, 1), padding="SAME")
        x = nn.max_pool(x, window_shape=(1, 5), strides=(1, 1), padding="SAME")
        pooled.append(x)
    return jnp.concatenate(pooled[::-1], axis=-1)


class YoloNeck(nn.Module):
    """Merges the feature maps of levels 3 to 5.

    Attributes:
      path_aggregation: Whether to add YOLOv4's SPP block at level 5 and its bottom-up path.
      depth: Number of layers in each `ConvStack`.
    """

    path_aggregation: bool
    depth: int = 5

    @nn.compact
    def __call__(self, feature_maps: dict[int, Array], train: bool) -> dict[int, Array]:
        """Maps {level: [B, H, W, C]} to feature maps of the same shapes, for levels 3 to 5."""
        channels = {level: feature_maps[level].shape[-1] // 2 for level in (3, 4, 5)}
        conv_names = map(_CONV_NAME.format, itertools.count())
        stack_names = map(_STACK_NAME.format, itertools.count())

        def apply_conv(x: Array, features: int, kernel_size: int = 1, stride: int = 1) -> Array:
            return ConvNormAct(features, kernel_size=kernel_size, stride=stride, name=next(conv_names))(x, train)

        def apply_stack(x: Array, features: int, depth: int = self.depth) -> Array:
            return ConvStack(features, depth, name=next(stack_names))(x, train)

        merged = {}
        if self.path_aggregation:
            spp_depth = min(3, self.depth)
            pooled = spatial_pyramid_pool(apply_stack(feature_maps[5], channels[5], depth=spp_depth))
            merged[5] = apply_stack(pooled, channels[5], depth=spp_depth)
        else:
            merged[5] = apply_stack(feature_maps[5], channels[5])

        for level in (4, 3):
            lateral = feature_maps[level]
            if self.path_aggregation:
                lateral = apply_conv(lateral, channels[level])
            upsampled = upsample_like(apply_conv(merged[level + 1], channels[level]), lateral)
            merged[level] = apply_stack(jnp.concatenate([upsampled, lateral], axis=-1), channels[level])

        if self.path_aggregation:
            for level in (4, 5):
                downsampled = apply_conv(merged[level - 1], channels[level], kernel_size=3, stride=2)
                merged[level] = apply_stack(jnp.concatenate([downsampled, merged[level]], axis=-1), channels[level])

        return {level: apply_conv(merged[level], 2 * channels[level], kernel_size=3) for level in (3, 4, 5)}
