"""Darknet-53 and CSPDarknet-53. Layer names match timm's, so its weights load by name."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.nets.layers import Conv, NormKind, apply_norm

Activation = Literal["leaky", "mish", "timm"]
"""Darknet's leaky ReLU (slope 0.1), Mish, or the leaky ReLU of timm's weights (slope 0.01)."""
_DROP_BLOCK_SIZE = 7


def mish(x: Array) -> Array:
    """Computes x · tanh(softplus(x)) with a single exponential."""
    exp_x = jnp.exp(jnp.minimum(x, 20))
    numerator = exp_x * (exp_x + 2)
    return x * numerator / (numerator + 2)


_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "leaky": partial(nn.leaky_relu, negative_slope=0.1),
    "mish": mish,
    "timm": partial(nn.leaky_relu, negative_slope=0.01),
}


class ConvNormAct(nn.Module):
    """Convolution, batch norm and activation: [B, H, W, C] → [B, ceil(H / stride), ceil(W / stride), features]."""

    features: int
    kernel_size: int = 1
    stride: int = 1
    activation: Activation = "leaky"
    norm_kind: NormKind = "batch"
    frozen: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = Conv(self.features, kernel=self.kernel_size, stride=self.stride, frozen=self.frozen, name="conv")(x)
        x = apply_norm(x, "frozen" if self.frozen else self.norm_kind, train, name="bn")
        return _ACTIVATIONS[self.activation](x)


def drop_block(x: Array, rate: float, key: Array) -> Array:
    """Applies DropBlock: zeroes random squares in each channel, and rescales the rest to preserve the mean.

    Args:
      x: [B, H, W, C].
      rate: Approximate fraction of the values to zero.
      key: PRNG key.

    Returns:
      [B, H, W, C].
    """
    block_size = min(_DROP_BLOCK_SIZE, *x.shape[1:3])
    block_centers = jax.random.bernoulli(key, rate / block_size**2, x.shape).astype(jnp.float32)
    keep_mask = 1 - nn.max_pool(block_centers, (block_size, block_size), padding="SAME")
    keep_fraction = jnp.maximum(keep_mask.mean(axis=(1, 2, 3), keepdims=True), 1e-3)
    return x * (keep_mask / keep_fraction).astype(x.dtype)


class Darknet(nn.Module):
    """The backbone of YOLO: [B, H, W, C] → {level: feature map at stride 2^level}, from level 1 on.

    Attributes:
      blocks: Number of residual blocks in each stage.
      cross_stage: Whether to use cross-stage partial (CSP) connections: half of a stage's channels bypass its blocks.
      width: Channel count of the stem.
      activation: Activation of every layer.
      norm_kind: Normalization of the layers that are not frozen.
      frozen_stages: Number of frozen stages: 1 freezes the stem and level 1, 2 also level 2, and so on.
      drop_block_rate: DropBlock rate after each of the last two stages.
    """

    blocks: tuple[int, ...] = (1, 2, 8, 8, 4)
    cross_stage: bool = False
    width: int = 32
    activation: Activation = "leaky"
    norm_kind: NormKind = "batch"
    frozen_stages: int = 0
    drop_block_rate: float = 0.0

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> dict[int, Array]:
        make_layer = partial(ConvNormAct, activation=self.activation, norm_kind=self.norm_kind)
        x = make_layer(self.width, kernel_size=3, frozen=self.frozen_stages > 0, name="stem.conv1")(x, train)
        feature_maps = {}
        for stage_index, num_blocks in enumerate(self.blocks):
            conv = partial(make_layer, frozen=stage_index < self.frozen_stages)
            prefix = f"stages.{stage_index}"
            channels = self.width * 2 ** (stage_index + 1)
            block_channels = channels // 2 if self.cross_stage and stage_index > 0 else channels
            x = conv(channels, kernel_size=3, stride=2, name=f"{prefix}.conv_down")(x, train)
            if self.cross_stage:
                x = conv(2 * block_channels, name=f"{prefix}.conv_exp")(x, train)
                bypass, x = jnp.split(x, 2, axis=-1)
            for block_index in range(num_blocks):
                y = conv(channels // 2, name=f"{prefix}.blocks.{block_index}.conv1")(x, train)
                x += conv(block_channels, kernel_size=3, name=f"{prefix}.blocks.{block_index}.conv2")(y, train)
            if self.cross_stage:
                x = conv(block_channels, name=f"{prefix}.conv_transition_b")(x, train)
                x = conv(channels, name=f"{prefix}.conv_transition")(jnp.concatenate([bypass, x], axis=-1), train)
            if train and self.drop_block_rate > 0 and stage_index >= len(self.blocks) - 2:
                x = drop_block(x, self.drop_block_rate, self.make_rng("sampling"))
            feature_maps[stage_index + 1] = x
        return feature_maps
