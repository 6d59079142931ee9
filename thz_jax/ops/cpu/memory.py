"""Control over data layout, fusion and scheduling in XLA's CPU backend, where copies can cost more than the matmuls."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

_MAX_TILE_ELEMENTS = 2**20


def pad_spatial(x: Array, padding: int) -> Array:
    """Pads both spatial axes of `x` [B, H, W, C] with `padding` zeros on each side."""
    return jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))


def prevent_fusion(function: Callable[..., Array], *args: Array) -> Array:
    """Returns `function(*args)` without fusing it with adjacent operations: `args` and the result are computed once.

    XLA treats elementwise arithmetic as free, and duplicates a long chain of it into every consumer. It removes an
    optimization barrier before the fusion pass, but never fuses across a conditional.
    """
    jitted = jax.jit(function)  # so that `eval_shape` and `cond` share one trace
    result_shape = jax.eval_shape(jitted, *args)
    opaque_true = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(opaque_true, jitted, lambda *_: jnp.zeros_like(result_shape), *args)


def add_data_dependency(weights: Array, dependency: Array) -> Array:
    """Returns `weights` unchanged, but scheduled after `dependency` has been computed.

    XLA would otherwise transform the weights of all layers first, and keep all of them in memory at once.
    """
    value = dependency[(0,) * dependency.ndim]
    opaque_true = (value != 0) | (value != 1)  # XLA cannot constant-fold this
    return jnp.where(opaque_true, weights, 0)


def add_residual_in_tiles(
    shortcut: Array, branch: Callable[[Array], Array], branch_input: Array, max_channels: int
) -> Array:
    """Computes `shortcut + branch(branch_input)` in tiles, so that the intermediate values stay in the cache.

    XLA also allocates its scratch memory in every call, and from 32 MB on glibc maps new pages for each allocation.

    Args:
      shortcut: [B, H, W, C].
      branch: Function that processes each spatial position independently.
      branch_input: [B, H, W, C].
      max_channels: Channel count of the widest intermediate value in `branch`.

    Returns:
      [B, H, W, C].
    """
    flat_shortcut = shortcut.reshape(1, 1, -1, shortcut.shape[-1])
    flat_input = branch_input.reshape(1, 1, -1, branch_input.shape[-1])
    num_positions = flat_shortcut.shape[2]
    num_tiles = math.ceil(num_positions * max_channels / _MAX_TILE_ELEMENTS)
    tile_size = math.ceil(num_positions / num_tiles)

    def add_tile(tile_index: Array, output: Array) -> Array:
        start = jnp.minimum(tile_index * tile_size, num_positions - tile_size)
        output_tile = jax.lax.dynamic_slice_in_dim(output, start, tile_size, axis=2)
        input_tile = jax.lax.dynamic_slice_in_dim(flat_input, start, tile_size, axis=2)
        # The last tile may overlap the previous one.
        is_unprocessed = start + jnp.arange(tile_size)[:, None] >= tile_index * tile_size
        output_tile = jnp.where(is_unprocessed, output_tile + branch(input_tile), output_tile)
        return jax.lax.dynamic_update_slice_in_dim(output, output_tile, start, axis=2)

    return jax.lax.fori_loop(0, num_tiles, add_tile, flat_shortcut).reshape(shortcut.shape)
