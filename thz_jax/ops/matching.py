"""Label assignment: matches the anchors or points of one image to its ground-truth objects.

A is the number of anchors or points, and M the padded number of objects. `Targets` have no batch axis here.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.ops import boxes
from thz_jax.ops.anchors import shape_iou
from thz_jax.structures.batch import Targets

_UNMATCHED = -1


class Match(NamedTuple):
    """The assignment of each anchor. An anchor that is neither positive nor negative is excluded from the loss.

    Attributes:
      object_index: [A] index of the matched object. It is in range for every anchor, but meaningful only if positive.
      positive: [A] True if the anchor is trained to predict that object.
      negative: [A] True if the anchor is trained as background.
    """

    object_index: Array
    positive: Array
    negative: Array


def force_match_best_anchors(affinity: Array, valid: Array) -> Array:
    """Greedily assigns each valid object its best unassigned anchor, so that no object is left without one.

    Args:
      affinity: [M, A] match quality. Higher is better.
      valid: [M] True for the objects to assign.

    Returns:
      [A] index of the object that each anchor is assigned to, or -1.
    """

    def assign_object(assigned_index: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        object_index, object_affinity, is_valid = inputs
        best_anchor = jnp.argmax(jnp.where(assigned_index < 0, object_affinity, -jnp.inf))
        updated = assigned_index.at[best_anchor].set(jnp.where(is_valid, object_index, assigned_index[best_anchor]))
        return updated, None

    unassigned = jnp.full(affinity.shape[1], _UNMATCHED)
    assigned_index, _ = jax.lax.scan(assign_object, unassigned, (jnp.arange(len(valid)), affinity, valid))
    return assigned_index


def match_anchors(
    anchors_xyxy: Array,
    targets: Targets,
    positive_iou: float,
    negative_iou: float,
    force_best: bool = True,
    excluded: Array | None = None,
) -> Match:
    """Matches anchors to objects by IoU, as RetinaNet and the RPN do.

    Args:
      anchors_xyxy: [A, 4].
      targets: Boxes [M, 4] and labels [M].
      positive_iou: An anchor is positive if its IoU with a valid object is at least this.
      negative_iou: An anchor is negative if its IoU with every valid or ignored box is below this.
      force_best: Whether the best anchor of each object is positive regardless of its IoU. Among several
        with the same IoU, only the first is.
      excluded: [A] True for the anchors that must be neither positive nor negative. By default there are none.

    Returns:
      The assignment of each anchor.
    """
    if excluded is None:
        excluded = jnp.zeros(len(anchors_xyxy), bool)
    ious = jnp.where(excluded, -jnp.inf, boxes.pairwise_iou(targets.boxes_xyxy, anchors_xyxy))
    valid_ious = jnp.where(targets.valid[:, None], ious, -1)
    forced_index = force_match_best_anchors(ious, targets.valid & force_best)
    positive = (forced_index >= 0) | (valid_ious.max(axis=0) >= positive_iou)
    overlaps_box = ((ious >= negative_iou) & (targets.valid | targets.ignored)[:, None]).any(axis=0)
    return Match(
        object_index=jnp.where(forced_index >= 0, forced_index, valid_ious.argmax(axis=0)),
        positive=positive,
        negative=~positive & ~overlaps_box & ~excluded,
    )


def match_points(points_xy: Array, targets: Targets, min_radius_px: float) -> Match:
    """Matches points to objects by center sampling.

    A point is positive if it lies in the center region of an object, which has half its width and height. If several
    regions contain the point, the smallest object takes it. The nearest point of each object is always positive. Other
    points are negative unless they lie in an ignored box.

    Args:
      points_xy: [A, 2] in pixels.
      targets: Boxes [M, 4] and labels [M].
      min_radius_px: Minimum half-width and half-height of a center region.

    Returns:
      The assignment of each point.
    """
    distance_xy = jnp.abs(points_xy[None] - boxes.compute_center_xy(targets.boxes_xyxy)[:, None])
    radius_xy = jnp.maximum(boxes.compute_size_wh(targets.boxes_xyxy)[:, None] / 4, min_radius_px)
    in_center = (distance_xy <= radius_xy).all(axis=-1) & targets.valid[:, None]
    smallest_index = jnp.where(in_center, boxes.compute_area(targets.boxes_xyxy)[:, None], jnp.inf).argmin(axis=0)
    forced_index = force_match_best_anchors(-distance_xy.sum(axis=-1), targets.valid)
    positive = (forced_index >= 0) | in_center.any(axis=0)
    return Match(
        object_index=jnp.where(forced_index >= 0, forced_index, smallest_index),
        positive=positive,
        negative=~positive & ~_is_in_ignored_box(points_xy, targets),
    )


def match_shapes(
    centers_xy: Array, sizes_wh: Array, strides_px: Array, targets: Targets, positive_iou: float | None
) -> Match:
    """Matches anchors to objects by shape, as YOLO does.

    Among the anchors whose grid cell contains the center of an object, the one with the highest shape IoU is positive.
    Other anchors are negative unless their center lies in an ignored box.

    Args:
      centers_xy: [A, 2] anchor centers in pixels.
      sizes_wh: [A, 2] anchor widths and heights.
      strides_px: [A, 1] side length of each anchor's grid cell.
      targets: Boxes [M, 4] and labels [M].
      positive_iou: If not None, every anchor of those grid cells whose shape IoU exceeds this is also positive.

    Returns:
      The assignment of each anchor.
    """
    offset_xy = boxes.compute_center_xy(targets.boxes_xyxy)[:, None] - centers_xy
    in_cell = ((-strides_px / 2 <= offset_xy) & (offset_xy < strides_px / 2)).all(axis=-1)
    shape_ious = shape_iou(boxes.compute_size_wh(targets.boxes_xyxy), sizes_wh)
    # Falls back to the nearest anchor if no grid cell is available, as for a center outside the image.
    affinity = jnp.where(in_cell, shape_ious, shape_ious - 1 - jnp.abs(offset_xy).sum(axis=-1))
    forced_index = force_match_best_anchors(affinity, targets.valid)
    in_cell_ious = shape_ious * (in_cell & targets.valid[:, None])
    positive = forced_index >= 0
    if positive_iou is not None:
        positive |= in_cell_ious.max(axis=0) > positive_iou
    negative = ~positive & ~_is_in_ignored_box(centers_xy, targets)
    object_index = jnp.where(forced_index >= 0, forced_index, in_cell_ious.argmax(axis=0))
    return Match(object_index=object_index, positive=positive, negative=negative)


def _is_in_ignored_box(points_xy: Array, targets: Targets) -> Array:
    """Returns a mask [A] of the `points_xy` [A, 2] that lie in an ignored box."""
    boxes_xyxy = targets.boxes_xyxy[:, None]
    inside = ((boxes_xyxy[..., :2] <= points_xy) & (points_xy <= boxes_xyxy[..., 2:])).all(axis=-1)
    return (inside & targets.ignored[:, None]).any(axis=0)
