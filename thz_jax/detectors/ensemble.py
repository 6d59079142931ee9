"""An ensemble of trained detectors whose boxes are merged by weighted box fusion. Its `kind` is "committee".

Different members produce different false positives, so a box that only one member predicts receives a low score.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from pydantic import Field, PositiveFloat, model_validator

from tfds_thz.errors import InputError
from thz_jax.detectors.interface import Detector, DetectorSettings, Losses, ModelSettings, Variables
from thz_jax.ops.boxes import pairwise_iou
from thz_jax.ops.nms import nms
from thz_jax.structures.batch import Images, ScoredBoxes, Targets

_MAX_CLUSTERS = 256
_MEMBER_KEY = "members_{}"
"""Flax's name for an element of `Ensemble.members`, and so its key in stored weights."""


class EnsembleSettings(DetectorSettings):
    """Config of an ensemble.

    Attributes:
      members: The settings of each member.
      weights: The relative weight of each member in the fusion.
      vote_iou: Boxes whose IoU exceeds this are fused.
      vote_power: Exponent of the power mean of the scores. Above 1 it favors a single confident member, and below 1
        it favors agreement.
      one_pass: Whether the members always run without test-time augmentation, as with `--fast`. The other members
        then provide the averaging that it would.
    """

    kind: Literal["committee"] = "committee"
    members: Annotated[tuple[ModelSettings, ...], Field(min_length=2)]
    weights: tuple[PositiveFloat, ...]
    vote_iou: Annotated[float, Field(gt=0, lt=1)] = 0.5
    vote_power: Annotated[float, Field(ge=0.25, le=8)] = 1.0
    one_pass: bool = False

    @model_validator(mode="after")
    def _check_weight_count(self) -> Self:
        if len(self.weights) != len(self.members):
            raise ValueError(f"expected {len(self.members)} weights, one per member, got {len(self.weights)}")
        return self

    @property
    def normalized_weights(self) -> tuple[float, ...]:
        """The `weights`, scaled to sum to 1."""
        return tuple(weight / sum(self.weights) for weight in self.weights)

    @property
    def has_fast_mode(self) -> bool:
        return not self.one_pass and any(member.has_fast_mode for member in self.members)

    def build(self, num_classes: int, dtype: DTypeLike = jnp.float32) -> Detector:
        return Ensemble(self, num_classes, dtype)


class EnsembleTeacherOutputs(NamedTuple):
    """The teacher outputs of an ensemble.

    Attributes:
      weights: The normalized weight of each member.
      member_outputs: The result of each member's `Detector.lesson`.
    """

    weights: tuple[float, ...]
    member_outputs: list[Any]


class Ensemble(Detector):
    """Runs every member and fuses their candidates. It can predict and be a teacher, but cannot be trained."""

    settings: EnsembleSettings

    def setup(self) -> None:
        # `min_score` applies to the fused scores only. A member with its own may skip the boxes of weaker candidates.
        unthresholded = [settings.model_copy(update={"min_score": 0.0}) for settings in self.settings.members]
        self.members = [
            settings.build(self.num_classes, self.dtype).clone(fast_paths=self.fast_paths) for settings in unthresholded
        ]

    def loss(self, images: Images, targets: Targets, train: bool) -> Losses:
        raise InputError(
            "an ensemble (model.kind=committee) cannot be trained. Train each member, then run `thz combine`."
        )

    def lesson(self, images: Images) -> EnsembleTeacherOutputs:
        member_outputs = [member.lesson(images) for member in self.members]
        return EnsembleTeacherOutputs(weights=self.settings.normalized_weights, member_outputs=member_outputs)

    def candidates(self, images: Images, fast: bool) -> ScoredBoxes:
        settings = self.settings
        disable_tta = fast or settings.one_pass
        member_detections = [
            member.candidates(images, disable_tta and member.settings.has_fast_mode) for member in self.members
        ]
        fuse_boxes = partial(
            weighted_box_fusion,
            weights=settings.normalized_weights,
            iou_threshold=settings.vote_iou,
            power=settings.vote_power,
        )
        return jax.vmap(fuse_boxes)(member_detections)

    def extract_features(self, images: Images) -> dict[int, Array]:
        """Concatenates the members' channels at each level, resized to the first member that has that level."""
        maps_by_level: dict[int, list[Array]] = {}
        for member in self.members:
            for level, features in member.extract_features(images).items():
                if member_maps := maps_by_level.setdefault(level, []):  # the members may differ in `zoom`
                    features = jax.image.resize(features, (*member_maps[0].shape[:3], features.shape[3]), "bilinear")
                member_maps.append(features)
        return {level: jnp.concatenate(member_maps, axis=-1) for level, member_maps in maps_by_level.items()}

    def compute_heatmap(self, images: Images) -> Array:
        """Returns the weighted power mean [B, H, W] of the members' heatmaps, as box fusion does for scores."""
        power = self.settings.vote_power
        heatmaps = jnp.stack([member.compute_heatmap(images) for member in self.members])
        return jnp.average(heatmaps**power, axis=0, weights=jnp.array(self.settings.weights)) ** (1 / power)


def weighted_box_fusion(
    member_detections: Sequence[ScoredBoxes], weights: Sequence[float], iou_threshold: float, power: float
) -> ScoredBoxes:
    """Fuses the detections of several members on one image.

    Per-class NMS on all boxes selects the cluster centers. Each member contributes its highest-scoring box in a
    cluster, or a score of 0 if it has none. The fused score is the weighted power mean of these scores, and the fused
    box is the mean of these boxes, weighted by `weight * score**power`.

    Args:
      member_detections: For each member, boxes [N, 4], scores [N] and labels [N], without a batch axis.
      weights: The weight of each member. They must sum to 1.
      iou_threshold: A box can join a cluster of its class if its IoU with the center exceeds this.
      power: Exponent of the power mean.

    Returns:
      Boxes [K, 4], scores [K] and labels [K] of at most 256 clusters. A score of 0 marks padding.
    """
    pooled = ScoredBoxes(*(jnp.concatenate(field) for field in zip(*member_detections, strict=True)))
    cluster_indices, cluster_scores = nms(
        pooled.boxes_xyxy,
        pooled.scores,
        groups=pooled.labels,
        iou_threshold=iou_threshold,
        max_outputs=min(_MAX_CLUSTERS, len(pooled.scores)),
    )
    cluster_boxes_xyxy = pooled.boxes_xyxy[cluster_indices]
    cluster_labels = pooled.labels[cluster_indices]

    total_weights = jnp.zeros_like(cluster_scores)
    weighted_boxes_xyxy = jnp.zeros_like(cluster_boxes_xyxy)
    for detections, member_weight in zip(member_detections, weights, strict=True):
        overlaps = pairwise_iou(cluster_boxes_xyxy, detections.boxes_xyxy) > iou_threshold  # [K, N]
        matches = overlaps & (cluster_labels[:, None] == detections.labels)
        # A box joins only its highest-scoring matching cluster, so that a weak neighbor does not inherit its score.
        in_cluster = matches & _make_argmax_mask(matches.astype(jnp.float32), axis=0)
        scores = jnp.where(in_cluster, detections.scores, 0)
        box_weights = member_weight * jnp.where(_make_argmax_mask(scores, axis=1), scores, 0) ** power
        total_weights += box_weights.sum(axis=1)
        weighted_boxes_xyxy += jnp.matmul(box_weights, detections.boxes_xyxy, precision="highest")

    # `cluster_scores` is 0 for padding. Where it is NaN, the NaN must propagate to the result.
    fused_scores = jnp.where(cluster_scores > 0, total_weights ** (1 / power), cluster_scores)
    fused_boxes_xyxy = weighted_boxes_xyxy / jnp.maximum(total_weights, 1e-30)[:, None]
    return ScoredBoxes(boxes_xyxy=fused_boxes_xyxy, scores=fused_scores, labels=cluster_labels)


def _make_argmax_mask(matrix: Array, axis: int) -> Array:
    """Returns a mask with the shape of `matrix` that is True at the first maximum along `axis`."""
    indices = jnp.expand_dims(jnp.arange(matrix.shape[axis]), 1 - axis)
    return indices == jnp.expand_dims(matrix.argmax(axis=axis), axis)


def merge_member_variables(member_variables: Sequence[Variables]) -> Variables:
    """Returns the variables of an ensemble, given those of its members in order."""
    merged: dict[str, dict[str, Any]] = {}
    for index, variables in enumerate(member_variables):
        for collection, tree in variables.items():
            merged.setdefault(collection, {})[_MEMBER_KEY.format(index)] = tree
    return merged


def get_member_variables(variables: Variables, index: int) -> Variables:
    """Returns the variables of the member at `index`, given the `variables` of an ensemble."""
    key = _MEMBER_KEY.format(index)
    return {collection: trees[key] for collection, trees in variables.items() if key in trees}
