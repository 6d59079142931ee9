"""The per-point outputs of `compact`, and how they are merged across test-time augmentation (TTA) and teachers."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thz_jax.ops import boxes
from thz_jax.ops.nms import nms

_MAX_POINTS_PER_PASS = 128
_MAX_CLUSTERS = 32
_CLUSTER_NMS_IOU = 0.7
_BOX_VOTING_IOU = 0.5


class DensePredictions(NamedTuple):
    """The network outputs at N points. Functions that process one image take them without the batch axis.

    Attributes:
      objectness_logits: [B, N] logits of the predicted IoU between the box and an object.
      boxes_xyxy: [B, N, 4] class-agnostic boxes.
      class_logits: [B, N, num_classes] softmax logits.
      class_boxes_xyxy: [B, N, num_classes, 4] class-specific boxes.
    """

    objectness_logits: Array
    boxes_xyxy: Array
    class_logits: Array
    class_boxes_xyxy: Array


def select_top_k_points(predictions: DensePredictions) -> DensePredictions:
    """Reduces `predictions` [B, N, ...] to the min(N, 128) points of each image with the highest objectness."""
    num_points = predictions.objectness_logits.shape[1]
    top_logits, top_indices = jax.lax.top_k(predictions.objectness_logits, min(_MAX_POINTS_PER_PASS, num_points))

    def gather_points(x: Array) -> Array:
        rows = jnp.take_along_axis(x.reshape(*x.shape[:2], -1), top_indices[..., None], axis=1)
        return rows.reshape(*top_indices.shape, *x.shape[2:])

    return DensePredictions(
        objectness_logits=top_logits,
        boxes_xyxy=gather_points(predictions.boxes_xyxy),
        class_logits=gather_points(predictions.class_logits),
        class_boxes_xyxy=gather_points(predictions.class_boxes_xyxy),
    )


def merge_tta_predictions(pass_predictions: Sequence[DensePredictions], class_exponent: float) -> tuple[Array, Array]:
    """Merges the predictions of the TTA passes over one image by box voting.

    Class-agnostic NMS selects the cluster centers. The objectness of a cluster is the mean, over the passes, of the
    highest objectness among the boxes that overlap its center. Its boxes and class probabilities are the means over
    these boxes, weighted by their squared objectness.

    Args:
      pass_predictions: For each pass, the predictions [N, ...] in the pixels of the original image.
      class_exponent: The score is objectness * class probability**class_exponent.

    Returns:
      The boxes [num_clusters, num_classes, 4] and their scores [num_clusters, num_classes]. Padding has score 0.
    """
    pooled = DensePredictions(*(jnp.concatenate(field) for field in zip(*pass_predictions, strict=True)))
    objectness = jax.nn.sigmoid(pooled.objectness_logits)
    class_probabilities = jax.nn.softmax(pooled.class_logits)
    cluster_indices, cluster_scores = nms(
        pooled.boxes_xyxy,
        objectness,
        groups=jnp.zeros(len(objectness), int),
        iou_threshold=_CLUSTER_NMS_IOU,
        max_outputs=_MAX_CLUSTERS,
    )

    def compute_votes(predictions: DensePredictions) -> Array:
        """Returns [num_clusters, N]: the objectness of the boxes that overlap each cluster center, and 0 elsewhere."""
        overlaps = boxes.pairwise_iou(pooled.boxes_xyxy[cluster_indices], predictions.boxes_xyxy) > _BOX_VOTING_IOU
        return overlaps * jax.nn.sigmoid(predictions.objectness_logits)

    pass_votes = [compute_votes(predictions) for predictions in pass_predictions]
    mean_objectness = jnp.stack([votes.max(axis=1) for votes in pass_votes]).mean(axis=0) * (cluster_scores > 0)
    weights = jnp.concatenate(pass_votes, axis=1)[..., None] ** 2
    weights /= jnp.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
    scores = mean_objectness[:, None] * (weights * class_probabilities).sum(axis=1) ** class_exponent
    boxes_xyxy = (weights[..., None] * pooled.class_boxes_xyxy).sum(axis=1)
    return boxes_xyxy, scores


def resample_teacher_outputs(
    student_points_xy: Array, teacher_predictions: DensePredictions, teacher_points_xy: Array
) -> DensePredictions:
    """Resamples a teacher's predictions to the student's points by nearest neighbor. The two may differ in `zoom`.

    Args:
      student_points_xy: [N, 2] in pixels.
      teacher_predictions: [B, T, ...].
      teacher_points_xy: [T, 2] in pixels.

    Returns:
      Predictions [B, N, ...].
    """
    nearest_indices = ((student_points_xy[:, None] - teacher_points_xy) ** 2).sum(axis=-1).argmin(axis=1)
    return DensePredictions(*(field[:, nearest_indices] for field in teacher_predictions))


def average_teacher_outputs(
    member_predictions: Sequence[DensePredictions], weights: Sequence[float]
) -> DensePredictions:
    """Averages the predictions of several teachers in probability space.

    The objectness is weighted by `weights`. Boxes and classes are weighted by `weights` times the member's objectness.

    Args:
      member_predictions: For each teacher, the predictions [B, N, ...] at the same points.
      weights: The weight of each teacher.

    Returns:
      Predictions [B, N, ...].
    """
    stacked = DensePredictions(*(jnp.stack(field) for field in zip(*member_predictions, strict=True)))
    log_member_weights = jnp.log(jnp.array(weights))[:, None, None]
    log_object = log_member_weights + jax.nn.log_sigmoid(stacked.objectness_logits)
    log_background = log_member_weights + jax.nn.log_sigmoid(-stacked.objectness_logits)
    log_point_weights = jax.nn.log_softmax(log_object, axis=0)[..., None]
    return DensePredictions(
        objectness_logits=jax.nn.logsumexp(log_object, axis=0) - jax.nn.logsumexp(log_background, axis=0),
        boxes_xyxy=(jnp.exp(log_point_weights) * stacked.boxes_xyxy).sum(axis=0),
        class_logits=jax.nn.logsumexp(log_point_weights + jax.nn.log_softmax(stacked.class_logits), axis=0),
        class_boxes_xyxy=(jnp.exp(log_point_weights)[..., None] * stacked.class_boxes_xyxy).sum(axis=0),
    )
