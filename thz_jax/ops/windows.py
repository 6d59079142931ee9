"""Square windows on a feature map, so that a convolutional head can be evaluated sparsely."""

import jax
import jax.numpy as jnp
from jax import Array


def extract_windows(x: Array, corners_yx: Array, window_size: int) -> tuple[Array, Array]:
    """Extracts K square windows from each feature map. Positions outside the feature map are 0.

    Args:
      x: [B, H, W, C].
      corners_yx: [B, K, 2] integer top-left corners, which may be out of bounds.
      window_size: Side length S of a window.

    Returns:
      The windows [B * K, S, S, C], and a mask [B * K, S, S, 1] that is 1 inside the feature map and 0 outside.
    """
    height, width = x.shape[1:3]
    rows = corners_yx[..., 0, None] + jnp.arange(window_size)
    columns = corners_yx[..., 1, None] + jnp.arange(window_size)
    rows = rows[..., :, None]
    columns = columns[..., None, :]
    in_bounds = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))[..., None].astype(x.dtype)
    gather_positions = jax.vmap(lambda features, row_indices, column_indices: features[row_indices, column_indices])
    windows = gather_positions(x, rows.clip(0, height - 1), columns.clip(0, width - 1))
    return jax.lax.collapse(windows * in_bounds, 0, 2), jax.lax.collapse(in_bounds, 0, 2)


def paste_windows(windows: Array, corners_yx: Array, shape_hw: tuple[int, ...]) -> Array:
    """Assembles feature maps from windows. Where windows overlap, the first takes precedence.

    Args:
      windows: [B * K, S, S, C].
      corners_yx: [B, K, 2] integer top-left corners.
      shape_hw: Height H and width W of the output.

    Returns:
      [B, H, W, C]. Positions that no window covers hold arbitrary finite values.
    """
    window_size = windows.shape[1]

    def paste_image_windows(image_windows: Array, image_corners_yx: Array) -> Array:
        offsets_yx = jnp.moveaxis(jnp.indices(shape_hw), 0, -1)[:, :, None] - image_corners_yx
        window_index = ((offsets_yx >= 0) & (offsets_yx < window_size)).all(axis=-1).argmax(axis=-1)
        local_yx = jnp.indices(shape_hw) - jnp.moveaxis(image_corners_yx[window_index], -1, 0)
        rows, columns = local_yx.clip(0, window_size - 1)
        return image_windows[window_index, rows, columns]

    return jax.vmap(paste_image_windows)(windows.reshape(*corners_yx.shape[:2], *windows.shape[1:]), corners_yx)


def find_top_left_corners(masks: Array) -> Array:
    """Returns the top-left corner (y, x) [..., 2] of the bounding box of each of the boolean `masks` [..., H, W]."""
    top = masks.any(axis=-1).argmax(axis=-1)
    left = masks.any(axis=-2).argmax(axis=-1)
    return jnp.stack([top, left], axis=-1)


def find_covering_tiles(mask: Array, tile_size: int, num_tiles: int) -> tuple[Array, Array]:
    """Selects the tiles of a regular grid that contain a True element of `mask`.

    Args:
      mask: [B, H, W] boolean.
      tile_size: Side length of a tile.
      num_tiles: Number of tiles to select per image. If fewer are required, the remainder are empty tiles.

    Returns:
      The top-left corners (y, x) [B, num_tiles, 2], and a scalar that is True if they cover the mask in every image.
    """
    batch_size, height, width = mask.shape
    mask = jnp.pad(mask, [(0, 0), (0, -height % tile_size), (0, -width % tile_size)])
    num_columns = mask.shape[2] // tile_size
    tiles = mask.reshape(batch_size, -1, tile_size, num_columns, tile_size)
    is_required = tiles.any(axis=(2, 4)).reshape(batch_size, -1)
    _, tile_indices = jax.lax.top_k(is_required.astype(jnp.float32), num_tiles)
    corners_yx = tile_size * jnp.stack(jnp.divmod(tile_indices, num_columns), axis=-1)
    return corners_yx, (is_required.sum(axis=1) <= num_tiles).all()
