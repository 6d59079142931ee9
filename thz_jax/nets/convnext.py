"""ConvNeXt (Liu et al., 2022). Layer names match timm's, so its weights load by name."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.nets.backbone import Backbone, BackboneSettings, Stages
from thz_jax.nets.layers import Layer, drop_path
from thz_jax.ops.conv import add_pointwise_residual, depthwise_conv2d, linear, materialize

_KERNEL_INIT = nn.initializers.truncated_normal(0.02)
_MLP_RATIO = 4


class ConvNeXtSettings(BackboneSettings):
    """Selects the ConvNeXt backbone."""

    kind: Literal["convnext"] = "convnext"

    def build(self, stages: Stages) -> Backbone:
        return ConvNeXt(stages)


class PatchEmbed(Layer):
    """Projects non-overlapping patches: [B, H, W, C] → [B, ceil(H / patch_size), ceil(W / patch_size), features].

    The bottom and right edges are zero-padded. With `patch_size=1` this is a linear layer.
    """

    features: int
    patch_size: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        size = self.patch_size
        batch_size, height, width, channels = x.shape
        kernel = self.get_weight("kernel", _KERNEL_INIT, (size, size, channels, self.features), x.dtype)
        if size > 1:
            if channels == 1:  # XLA would compute the image's gamma inside the transpose, without vectorizing it
                x = materialize(x, optimized=self.optimized)
            x = jnp.pad(x, ((0, 0), (0, -height % size), (0, -width % size), (0, 0)))
            x = x.reshape(batch_size, x.shape[1] // size, size, x.shape[2] // size, size * channels).swapaxes(2, 3)
            x = x.reshape(*x.shape[:3], -1)
        y = linear(x, kernel.reshape(-1, self.features), optimized=self.optimized, bfloat16_matmul=self.bfloat16_matmul)
        return y + self.get_weight("bias", nn.initializers.zeros, (self.features,), x.dtype)


class DepthwiseConv(Layer):
    """A 7 × 7 depthwise convolution with bias: [B, H, W, C] → [B, H, W, C]."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        kernel = self.get_weight("kernel", _KERNEL_INIT, (7, 7, 1, channels), x.dtype)
        y = depthwise_conv2d(x, kernel, optimized=self.optimized)
        return y + self.get_weight("bias", nn.initializers.zeros, (channels,), x.dtype)


class LayerNorm(Layer):
    """Layer normalization over the last axis, computed in float32."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.get_weight("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        bias = self.get_weight("bias", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        centered = x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
        variance = (centered**2).mean(axis=-1, keepdims=True)
        return (centered * jax.lax.rsqrt(variance + 1e-6) * scale + bias).astype(x.dtype)


def gelu(x: Array) -> Array:
    """Computes the exact GELU, with which timm's weights were trained. Flax's version uses erfc, which is slower."""
    x_float32 = x.astype(jnp.float32)
    return (0.5 * x_float32 * (1 + jax.lax.erf(x_float32 * 0.5**0.5))).astype(x.dtype)


class ConvNeXtBlock(Layer):
    """A residual block of depthwise convolution, layer norm, MLP and layer scale: [B, H, W, C] → [B, H, W, C]."""

    drop_path_rate: float = 0.0

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        channels = x.shape[-1]
        hidden_channels = _MLP_RATIO * channels

        def apply_mlp(y: Array) -> Array:
            y = LayerNorm(frozen=self.frozen, name="norm")(y)
            y = gelu(PatchEmbed(hidden_channels, frozen=self.frozen, name="mlp.fc1")(y))
            y = PatchEmbed(channels, frozen=self.frozen, name="mlp.fc2")(y)
            return y * self.get_weight("gamma", nn.initializers.constant(0.1), (channels,), x.dtype)

        y = DepthwiseConv(frozen=self.frozen, name="conv_dw")(x)
        if train or self.is_initializing():
            return x + drop_path(apply_mlp(y), self.drop_path_rate, train)
        return add_pointwise_residual(x, apply_mlp, y, max_channels=hidden_channels, optimized=self.optimized)


class ConvNeXt(Backbone):
    """The ConvNeXt backbone. ConvNeXt-T has `blocks=(3, 3, 9, 3)` and `width=96`."""

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> dict[int, Array]:
        stages = self.stages
        stem_frozen = stages.frozen > 0
        x = PatchEmbed(stages.width, patch_size=4, frozen=stem_frozen, name="stem.0")(x)
        x = LayerNorm(frozen=stem_frozen, name="stem.1")(x)
        feature_maps = {}
        for stage_index, num_blocks in enumerate(stages.blocks):
            frozen = stage_index + 1 < stages.frozen
            prefix = f"stages.{stage_index}"
            if stage_index > 0:
                channels = stages.width * 2**stage_index
                x = LayerNorm(frozen=frozen, name=f"{prefix}.downsample.0")(x)
                x = PatchEmbed(channels, patch_size=2, frozen=frozen, name=f"{prefix}.downsample.1")(x)
            for block_index in range(num_blocks):
                drop_path_rate = stages.get_drop_path_rate(stage_index, block_index)
                x = ConvNeXtBlock(drop_path_rate, frozen=frozen, name=f"{prefix}.blocks.{block_index}")(x, train)
            feature_maps[stage_index + 2] = x
        return feature_maps
