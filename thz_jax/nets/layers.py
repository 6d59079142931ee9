"""Layers shared by the networks. They compute in the dtype of their input and store float32 parameters.

Frozen weights are stored in the `frozen` collection instead of `params`, so the optimizer and weight decay skip them.
"""

from dataclasses import KW_ONLY
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from thz_jax.ops.conv import conv2d

FastPath = Literal["convolutions", "windows", "bfloat16_matmul"]
"""An optimization that a network may use in place of the reference implementation.

- "convolutions": the CPU implementations in `ops/cpu`, and the max pooling that is faster on a CPU.
- "windows": sparse evaluation of RetinaNet's box head.
- "bfloat16_matmul": bfloat16 matmul operands with float32 accumulation, on a CPU.
"""
DEFAULT_FAST_PATHS: tuple[FastPath, ...] = ("convolutions", "windows")
"""The fast paths that match the reference implementation up to float32 rounding."""
NormKind = Literal["batch", "frozen"]
_BATCH_NORM_EPSILON = 1e-5


def is_fast_path_enabled(module: nn.Module, fast_path: FastPath) -> bool:
    """Returns True if `module` may use `fast_path`.

    The nearest module with a `fast_paths` attribute decides, searching from `module` upwards. That is usually the
    detector. Without one, `DEFAULT_FAST_PATHS` applies.
    """
    ancestor: object = module
    while isinstance(ancestor, nn.Module) and not hasattr(ancestor, "fast_paths"):
        ancestor = ancestor.parent
    return fast_path in getattr(ancestor, "fast_paths", DEFAULT_FAST_PATHS)


class Layer(nn.Module):
    """Base class of layers whose weights can be frozen.

    Attributes:
      frozen: Whether the weights are excluded from training.
    """

    _: KW_ONLY
    frozen: bool = False

    @property
    def optimized(self) -> bool:
        """The `optimized` argument for the operators in `ops/conv.py`."""
        return is_fast_path_enabled(self, "convolutions")

    @property
    def bfloat16_matmul(self) -> bool:
        """The `bfloat16_matmul` argument for the operators in `ops/conv.py`."""
        return is_fast_path_enabled(self, "bfloat16_matmul")

    def get_weight(
        self, name: str, initializer: nn.initializers.Initializer, shape: tuple[int, ...], dtype: DTypeLike
    ) -> Array:
        """Declares the weight `name` in the `frozen` or `params` collection, and returns it cast to `dtype`."""
        if self.frozen:
            variable = self.variable("frozen", name, lambda: initializer(self.make_rng("params"), shape))
            return variable.value.astype(dtype)
        return self.param(name, initializer, shape).astype(dtype)


class Conv(Layer):
    """A 2D convolution: [B, H, W, C] → [B, H', W', features].

    The padding is symmetric, as in PyTorch. `SAME` padding would shift the output of a strided layer relative to the
    network that its pretrained weights come from.

    Attributes:
      features: Number of output channels.
      kernel: Kernel size on both spatial axes.
      stride: Stride on both spatial axes.
      bias: Initial value of the bias, or None for no bias.
      kernel_init: Kernel initializer.
      padded: Whether to pad every side with `kernel // 2` zeros, so that H' is ceil(H / stride).
    """

    features: int
    kernel: int = 3
    stride: int = 1
    bias: float | None = None
    kernel_init: nn.initializers.Initializer = nn.initializers.he_normal()
    padded: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel_shape = (self.kernel, self.kernel, x.shape[-1], self.features)
        y = conv2d(
            x,
            self.get_weight("kernel", self.kernel_init, kernel_shape, x.dtype),
            stride=self.stride,
            padded=self.padded,
            optimized=self.optimized,
            bfloat16_matmul=self.bfloat16_matmul,
        )
        if self.bias is None:
            return y
        return y + self.get_weight("bias", nn.initializers.constant(self.bias), (self.features,), x.dtype)


class FrozenBatchNorm(nn.Module):
    """Batch norm over the last axis with fixed statistics, scale and bias."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        scale = self.variable("frozen", "scale", jnp.ones, channels, jnp.float32).value
        bias = self.variable("frozen", "bias", jnp.zeros, channels, jnp.float32).value
        mean = self.variable("frozen", "mean", jnp.zeros, channels, jnp.float32).value
        variance = self.variable("frozen", "var", jnp.ones, channels, jnp.float32).value
        gain = scale * jax.lax.rsqrt(variance + _BATCH_NORM_EPSILON)
        return x * gain.astype(x.dtype) + (bias - mean * gain).astype(x.dtype)


def apply_norm(x: Array, kind: NormKind, train: bool, name: str) -> Array:
    """Creates and applies a batch norm layer. Call it from a compact module.

    Args:
      x: [..., C].
      kind: "batch" for a trainable layer, or "frozen" for a `FrozenBatchNorm`.
      train: Whether a trainable layer uses and updates the batch statistics.
      name: Name of the submodule.

    Returns:
      [..., C].
    """
    if kind == "frozen":
        return FrozenBatchNorm(name=name)(x)
    # Flax's momentum is the weight of the previous statistics: 0.9 corresponds to PyTorch's 0.1.
    layer = nn.BatchNorm(
        use_running_average=not train, momentum=0.9, epsilon=_BATCH_NORM_EPSILON, dtype=x.dtype, name=name
    )
    return layer(x)


def drop_path(branch: Array, rate: float, train: bool) -> Array:
    """Applies stochastic depth to the output of a residual branch. Call it from a compact module.

    Args:
      branch: [B, H, W, C].
      rate: Probability of zeroing the branch for an image. The other images are scaled by 1 / (1 − rate).
      train: If False, `branch` is returned unchanged.

    Returns:
      [B, H, W, C].
    """
    return nn.Dropout(rate, broadcast_dims=(1, 2, 3), deterministic=not train, rng_collection="sampling")(branch)


def upsample_like(x: Array, reference: Array) -> Array:
    """Upsamples `x` [B, H, W, C] by 2 (nearest neighbor), and crops it to the possibly odd size of `reference`."""
    return x.repeat(2, axis=1).repeat(2, axis=2)[:, : reference.shape[1], : reference.shape[2]]


def max_pool(x: Array, *, optimized: bool = True) -> Array:
    """Applies 3 × 3 max pooling with stride 2 and zero padding.

    Args:
      x: [B, H, W, C].
      optimized: Whether to use the separable implementation. Its gradient is much faster on a CPU, but it is slow in
        ONNX Runtime.

    Returns:
      [B, ceil(H / 2), ceil(W / 2), C].
    """
    if not optimized:
        return nn.max_pool(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), window_shape=(3, 3), strides=(2, 2))
    for axis in (1, 2):
        padding = [(0, 0)] * 4
        padding[axis] = (0, x.shape[axis] % 2)
        pairs = jnp.pad(x, padding).reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        even = jax.lax.index_in_dim(pairs, 0, axis + 1, keepdims=False)
        odd = jax.lax.index_in_dim(pairs, 1, axis + 1, keepdims=False)
        padding[axis] = (1, 0)
        previous_odd = jnp.pad(jax.lax.slice_in_dim(odd, 0, -1, axis=axis), padding)
        x = jnp.where(odd > previous_odd, odd, previous_odd)
        x = jnp.where(even > x, even, x)
    return x
