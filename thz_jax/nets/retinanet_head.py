"""The convolutional head of RetinaNet, with dense and sparse evaluation."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from thz_jax.nets.layers import DEFAULT_FAST_PATHS, Conv, FastPath
from thz_jax.ops import windows

_TILE_SIZE = 8
_MAX_TILES = 12


class RetinaNetHead(nn.Module):
    """A stack of 3 × 3 convolutions whose weights are shared by all pyramid levels.

    Attributes:
      width: Channel count of the hidden layers.
      depth: Number of hidden layers.
      num_outputs: Channel count of the output.
      output_bias: Initial bias of the output layer.
      fast_paths: Sparse evaluation requires "windows". Without it, every method computes the entire feature map.
    """

    width: int
    depth: int
    num_outputs: int
    output_bias: float
    fast_paths: tuple[FastPath, ...] = DEFAULT_FAST_PATHS

    @nn.compact
    def __call__(self, x: Array, in_bounds: Array | None = None) -> Array:
        """Applies the head to feature maps, or to windows of them.

        Args:
          x: [B, H, W, C].
          in_bounds: If `x` holds windows, a mask [B, H, W, 1] that is 0 outside the feature map. The layers are then
            unpadded, so each removes one position from every side, and the mask replaces their zero padding.

        Returns:
          [B, H, W, num_outputs] float32. For windows, H and W are smaller by `2 * (depth + 1)`.
        """
        # The standard deviation is the usual 0.01 at 256 channels. With 0.01, a narrower head's activations vanish.
        hidden_init = nn.initializers.normal(0.01 * math.sqrt(256 / self.width))
        output_init = nn.initializers.normal(0.01)
        padded = in_bounds is None
        for index in range(self.depth):
            x = nn.relu(Conv(self.width, bias=0.0, kernel_init=hidden_init, padded=padded, name=f"conv{index}")(x))
            if in_bounds is not None:
                in_bounds = in_bounds[:, 1:-1, 1:-1]
                x *= in_bounds
        x = Conv(self.num_outputs, bias=self.output_bias, kernel_init=output_init, padded=padded, name="out")(x)
        return x.astype(jnp.float32)

    def apply_to_objects(self, x: Array, object_masks: Array, window_size: int) -> Array:
        """Evaluates the head in one window per object.

        Args:
          x: [B, H, W, C].
          object_masks: [B, M, H, W] boolean positions at which the output is required, for each object.
          window_size: Side length of a square that can contain any one of the masks.

        Returns:
          [B, H, W, num_outputs] float32, valid only where a mask is True.
        """
        if not self._is_sparse_faster(x, num_windows=object_masks.shape[1], window_size=window_size):
            return self(x)
        return self._apply_to_windows(x, windows.find_top_left_corners(object_masks), window_size)

    def apply_to_mask(self, x: Array, mask: Array) -> Array:
        """Evaluates the head in the tiles that cover `mask`, or densely if that requires more than `_MAX_TILES`.

        Args:
          x: [B, H, W, C].
          mask: [B, H, W] boolean positions at which the output is required.

        Returns:
          [B, H, W, num_outputs] float32, valid only where `mask` is True.
        """
        if not self._is_sparse_faster(x, num_windows=_MAX_TILES, window_size=_TILE_SIZE):
            return self(x)
        corners_yx, is_covered = windows.find_covering_tiles(mask, _TILE_SIZE, _MAX_TILES)
        return nn.cond(
            is_covered, lambda head: head._apply_to_windows(x, corners_yx, _TILE_SIZE), lambda head: head(x), self
        )

    @nn.nowrap
    def _is_sparse_faster(self, x: Array, num_windows: int, window_size: int) -> bool:
        """Returns True if windows are enabled and, averaged over the layers, cover less than half of `x`."""
        sparse_area = num_windows * (window_size + self.depth + 1) ** 2
        return "windows" in self.fast_paths and 2 * sparse_area < x.shape[1] * x.shape[2]

    def _apply_to_windows(self, x: Array, corners_yx: Array, window_size: int) -> Array:
        halo = self.depth + 1
        inputs, in_bounds = windows.extract_windows(x, corners_yx - halo, window_size + 2 * halo)
        return windows.paste_windows(self(inputs, in_bounds), corners_yx, x.shape[1:3])
