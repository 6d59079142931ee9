"""Box geometry, IoU variants and box coders.

Boxes are [..., 4] arrays of (x1, y1, x2, y2) in continuous coordinates: the width is x2 - x1, without a +1. The leading
dimensions of two box arguments broadcast against each other.
"""

import jax
import jax.numpy as jnp
from jax import Array

_EPSILON = 1e-12
_MAX_LOG_SCALE = 5.0


def compute_size_wh(boxes_xyxy: Array) -> Array:
    """Returns the width and height [..., 2] of `boxes_xyxy` [..., 4], clamped at 0."""
    return jnp.maximum(boxes_xyxy[..., 2:] - boxes_xyxy[..., :2], 0)


def compute_center_xy(boxes_xyxy: Array) -> Array:
    """Returns the center [..., 2] of `boxes_xyxy` [..., 4]."""
    return (boxes_xyxy[..., :2] + boxes_xyxy[..., 2:]) / 2


def build_from_centers(centers_xy: Array, sizes_wh: Array) -> Array:
    """Returns the xyxy boxes [..., 4] with the given `centers_xy` [..., 2] and `sizes_wh` [..., 2]."""
    return jnp.concatenate([centers_xy - sizes_wh / 2, centers_xy + sizes_wh / 2], axis=-1)


def compute_area(boxes_xyxy: Array) -> Array:
    """Returns the area [...] of `boxes_xyxy` [..., 4]. An inverted box has area 0."""
    size_wh = compute_size_wh(boxes_xyxy)
    return size_wh[..., 0] * size_wh[..., 1]


def _compute_intersection_and_union(boxes1_xyxy: Array, boxes2_xyxy: Array) -> tuple[Array, Array]:
    bottom_right = jnp.minimum(boxes1_xyxy[..., 2:], boxes2_xyxy[..., 2:])
    top_left = jnp.maximum(boxes1_xyxy[..., :2], boxes2_xyxy[..., :2])
    size_wh = jnp.maximum(bottom_right - top_left, 0)
    intersection = size_wh[..., 0] * size_wh[..., 1]
    union = compute_area(boxes1_xyxy) + compute_area(boxes2_xyxy) - intersection
    return intersection, jnp.maximum(union, _EPSILON)


def _compute_enclosing_box(boxes1_xyxy: Array, boxes2_xyxy: Array) -> Array:
    top_left = jnp.minimum(boxes1_xyxy[..., :2], boxes2_xyxy[..., :2])
    bottom_right = jnp.maximum(boxes1_xyxy[..., 2:], boxes2_xyxy[..., 2:])
    return jnp.concatenate([top_left, bottom_right], axis=-1)


def _compute_aspect_angle(boxes_xyxy: Array) -> Array:
    """Returns arctan(width / height)."""
    width = compute_size_wh(boxes_xyxy)[..., 0]
    height = compute_size_wh(boxes_xyxy)[..., 1]
    return jnp.arctan(width / jnp.maximum(height, 1e-6))


def iou(boxes1_xyxy: Array, boxes2_xyxy: Array) -> Array:
    """Computes the elementwise intersection over union.

    Args:
      boxes1_xyxy: [..., 4].
      boxes2_xyxy: [..., 4].

    Returns:
      [...] IoU in [0, 1]. It is 0 for two empty boxes.
    """
    intersection, union = _compute_intersection_and_union(boxes1_xyxy, boxes2_xyxy)
    return intersection / union


def pairwise_iou(boxes1_xyxy: Array, boxes2_xyxy: Array) -> Array:
    """Computes the IoU of every pair of boxes.

    Args:
      boxes1_xyxy: [N, 4].
      boxes2_xyxy: [M, 4].

    Returns:
      [N, M] IoU.
    """
    return iou(boxes1_xyxy[:, None], boxes2_xyxy[None])


def generalized_iou(boxes1_xyxy: Array, boxes2_xyxy: Array) -> Array:
    """Computes the elementwise GIoU: IoU − (enclosing area − union) / enclosing area.

    Args:
      boxes1_xyxy: [..., 4].
      boxes2_xyxy: [..., 4].

    Returns:
      [...] GIoU in [-1, 1].
    """
    intersection, union = _compute_intersection_and_union(boxes1_xyxy, boxes2_xyxy)
    enclosing_area = jnp.maximum(compute_area(_compute_enclosing_box(boxes1_xyxy, boxes2_xyxy)), _EPSILON)
    return intersection / union - (enclosing_area - union) / enclosing_area


def complete_iou(boxes1_xyxy: Array, boxes2_xyxy: Array) -> Array:
    """Computes the elementwise CIoU: IoU − (center distance / diagonal of the enclosing box)² − α v.

    v measures the difference between the aspect ratios. Its weight α = v / (1 − IoU + v) receives no gradient.

    Args:
      boxes1_xyxy: [..., 4].
      boxes2_xyxy: [..., 4].

    Returns:
      [...] CIoU, at most 1.
    """
    overlap = iou(boxes1_xyxy, boxes2_xyxy)
    enclosing_wh = compute_size_wh(_compute_enclosing_box(boxes1_xyxy, boxes2_xyxy))
    squared_diagonal = jnp.maximum((enclosing_wh**2).sum(axis=-1), _EPSILON)
    squared_distance = ((compute_center_xy(boxes1_xyxy) - compute_center_xy(boxes2_xyxy)) ** 2).sum(axis=-1)
    aspect_penalty = (2 / jnp.pi * (_compute_aspect_angle(boxes1_xyxy) - _compute_aspect_angle(boxes2_xyxy))) ** 2
    alpha = jax.lax.stop_gradient(aspect_penalty / jnp.maximum(1 - overlap + aspect_penalty, _EPSILON))
    return overlap - squared_distance / squared_diagonal - alpha * aspect_penalty


def encode_box_deltas(boxes_xyxy: Array, anchors_xyxy: Array) -> Array:
    """Encodes boxes relative to anchors, with the R-CNN box coder.

    Args:
      boxes_xyxy: [..., 4].
      anchors_xyxy: [..., 4].

    Returns:
      [..., 4] deltas (dx, dy, dw, dh): the center offset in units of the anchor size, and the log of the size ratio.
    """
    anchor_wh = compute_size_wh(anchors_xyxy)
    shift_xy = (compute_center_xy(boxes_xyxy) - compute_center_xy(anchors_xyxy)) / anchor_wh
    log_scale_wh = jnp.log(compute_size_wh(boxes_xyxy) / anchor_wh)
    return jnp.concatenate([shift_xy, log_scale_wh], axis=-1)


def decode_box_deltas(deltas: Array, anchors_xyxy: Array) -> Array:
    """Inverts `encode_box_deltas`. dw and dh are clamped, so that the exponential cannot overflow.

    Args:
      deltas: [..., 4] (dx, dy, dw, dh).
      anchors_xyxy: [..., 4].

    Returns:
      [..., 4] xyxy boxes.
    """
    anchor_wh = compute_size_wh(anchors_xyxy)
    scale_wh = jnp.exp(jnp.minimum(deltas[..., 2:], _MAX_LOG_SCALE))
    centers_xy = compute_center_xy(anchors_xyxy) + deltas[..., :2] * anchor_wh
    return build_from_centers(centers_xy, anchor_wh * scale_wh)


def encode_corner_offsets(boxes_xyxy: Array, anchors_xyxy: Array, std: float) -> Array:
    """Encodes boxes relative to anchors, with the box coder of keras-retinanet.

    Args:
      boxes_xyxy: [..., 4].
      anchors_xyxy: [..., 4].
      std: Standard deviation by which the offsets are normalized.

    Returns:
      [..., 4] offsets of x1, y1, x2 and y2 from those of the anchor, in units of `std` times its width or height.
    """
    return (boxes_xyxy - anchors_xyxy) / (jnp.tile(compute_size_wh(anchors_xyxy), 2) * std)


def decode_corner_offsets(offsets: Array, anchors_xyxy: Array, std: float) -> Array:
    """Inverts `encode_corner_offsets`.

    Args:
      offsets: [..., 4].
      anchors_xyxy: [..., 4].
      std: Standard deviation by which the offsets were normalized.

    Returns:
      [..., 4] xyxy boxes.
    """
    return anchors_xyxy + offsets * jnp.tile(compute_size_wh(anchors_xyxy), 2) * std


def transform_points(points_xy: Array, affine: Array) -> Array:
    """Applies an affine transform to points.

    Args:
      points_xy: [..., 2].
      affine: [2, 3] matrix that multiplies (x, y, 1).

    Returns:
      [..., 2] transformed points.
    """
    # Elementwise, because an accelerator computes a matmul in reduced precision.
    return points_xy[..., :1] * affine[:, 0] + points_xy[..., 1:] * affine[:, 1] + affine[:, 2]


def transform_boxes(boxes_xyxy: Array, affine: Array) -> Array:
    """Applies an axis-aligned affine transform to boxes.

    Args:
      boxes_xyxy: [..., 4].
      affine: [2, 3] matrix that may scale, flip and translate, but not rotate or shear.

    Returns:
      [..., 4] transformed boxes, with x1 <= x2 and y1 <= y2 also after a flip.
    """
    corner1_xy = transform_points(boxes_xyxy[..., :2], affine)
    corner2_xy = transform_points(boxes_xyxy[..., 2:], affine)
    return jnp.concatenate([jnp.minimum(corner1_xy, corner2_xy), jnp.maximum(corner1_xy, corner2_xy)], axis=-1)
