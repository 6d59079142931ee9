"""Convolutions with bfloat16 operands and float32 accumulation, for CPUs with bfloat16 instructions.

XLA has a fast mixed-precision kernel only for an untransposed matmul. It computes a convolution, or a matmul with a
transposed operand, in float32, so this module avoids both. The relative rounding error is about 0.3%.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.ops.cpu.memory import pad_spatial, prevent_fusion
from thz_jax.ops.patches import extract_patches3x3


def _matmul(lhs: Array, rhs: Array, rhs_axis: int = 0) -> Array:
    """Contracts the last axis of `lhs` with axis `rhs_axis` of the matrix `rhs`."""
    # The barriers prevent XLA from folding a transpose into the matmul, for which it would have no kernel.
    rows = jax.lax.optimization_barrier(lhs.reshape(-1, lhs.shape[-1]).astype(jnp.bfloat16))
    y = jax.lax.dot_general(
        rows,
        rhs.astype(jnp.bfloat16),
        dimension_numbers=(((1,), (rhs_axis,)), ((), ())),
        precision="default",
        preferred_element_type=jnp.float32,
    )
    return jax.lax.optimization_barrier(y).reshape(*lhs.shape[:-1], -1)


def _contract_positions(lhs: Array, rhs: Array) -> Array:
    """Contracts `lhs` [B, H, W, C] and `rhs` [B, H, W, K] to [C, K]. This requires a transpose of `lhs`."""

    def transpose_and_flatten(x: Array) -> Array:
        # Without the flattening, XLA would infer a column-major operand and multiply in float32.
        return x.reshape(-1, x.shape[-1]).T.ravel().astype(jnp.bfloat16)

    transposed = prevent_fusion(transpose_and_flatten, lhs)
    return _matmul(transposed.reshape(lhs.shape[-1], -1), rhs.reshape(-1, rhs.shape[-1]))


@jax.custom_vjp
def pointwise_conv(x: Array, weights: Array) -> Array:
    """Returns `x` [B, H, W, C] @ `weights` [C, K] as float32 [B, H, W, K]."""
    return _matmul(x, weights)


def _pointwise_conv_fwd(x: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    return _matmul(x, weights), (x, weights)


def _pointwise_conv_bwd(residuals: tuple[Array, Array], grad_output: Array) -> tuple[Array, Array]:
    x, weights = residuals
    grad_input = _matmul(grad_output, weights, rhs_axis=1)
    # Transposes the smaller operand.
    if x.size <= grad_output.size:
        return grad_input, _contract_positions(x, grad_output)
    return grad_input, _contract_positions(grad_output, x).T


pointwise_conv.defvjp(_pointwise_conv_fwd, _pointwise_conv_bwd)


def _extract_bfloat16_patches(x: Array, stride: int) -> Array:
    # Copies the values as uint16, because XLA would copy bfloat16 values as float32.
    bits = jax.lax.bitcast_convert_type(pad_spatial(x, 1).astype(jnp.bfloat16), jnp.uint16)
    return jax.lax.bitcast_convert_type(extract_patches3x3(bits, stride), jnp.bfloat16)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def conv3x3(x: Array, kernel: Array, stride: int) -> Array:
    """Computes a 3 × 3 convolution with padding 1, by im2col.

    Args:
      x: [B, H, W, C] float32.
      kernel: [3, 3, C, K].
      stride: Stride on both spatial axes.

    Returns:
      [B, ceil(H / stride), ceil(W / stride), K] float32.
    """
    return _matmul(_extract_bfloat16_patches(x, stride), jax.lax.collapse(kernel, 0, 3))


def _conv3x3_fwd(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return conv3x3(x, kernel, stride), (x, kernel)


def _conv3x3_bwd(stride: int, residuals: tuple[Array, Array], grad_output: Array) -> tuple[Array, Array]:
    x, kernel = residuals

    def compute_kernel_gradient(x: Array, grad_output: Array) -> Array:
        return _contract_positions(grad_output, _extract_bfloat16_patches(x, stride)).T

    # Forces XLA to recompute the patches. Reusing those of the forward pass would take 4.5 times the memory.
    grad_kernel = prevent_fusion(compute_kernel_gradient, x, grad_output).reshape(kernel.shape)
    if stride == 1:
        return conv3x3(grad_output, kernel[::-1, ::-1].swapaxes(2, 3), 1), grad_kernel
    scatter_patches = jax.linear_transpose(lambda x: extract_patches3x3(pad_spatial(x, 1), stride), x)
    (grad_input,) = scatter_patches(_matmul(grad_output, jax.lax.collapse(kernel, 0, 3), rhs_axis=1))
    return grad_input, grad_kernel


conv3x3.defvjp(_conv3x3_fwd, _conv3x3_bwd)
