"""RetinaNet, with the anchors, box coder and losses of keras-retinanet.

In shapes, A is the number of anchors of all pyramid levels, and M the padded number of objects per image.
"""

import math
from functools import partial
from typing import Annotated, Any, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from thz_jax.detectors.interface import Detector, DetectorSettings, Losses, select_top_k_detections
from thz_jax.nets.architectures import Architecture
from thz_jax.nets.backbone import AnyBackboneSettings, Stages
from thz_jax.nets.fpn import FeaturePyramid
from thz_jax.nets.layers import NormKind, is_fast_path_enabled
from thz_jax.nets.resnet import BLOCKS_BY_DEPTH, ResNetDepth, ResNetSettings, has_bottlenecks
from thz_jax.nets.retinanet_head import RetinaNetHead
from thz_jax.ops import anchors, boxes, losses
from thz_jax.ops.conv import materialize
from thz_jax.ops.heatmaps import render_anchor_scores
from thz_jax.ops.matching import Match, match_anchors
from thz_jax.structures.batch import Images, ScoredBoxes, Targets
from thz_jax.structures.schema import Fraction

_OFFSET_STD = 0.2
_SMOOTH_L1_SIGMA = 3.0
_PRIOR_PROBABILITY = 0.01
_MAX_CANDIDATES = 1000


class RetinaNetSettings(DetectorSettings):
    """Config of RetinaNet.

    Attributes:
      backbone: The backbone. The detector uses its levels from `min_level` to 5.
      depth: ResNet depth, which determines the block type and the default of `blocks`.
      blocks: Number of blocks in each of the four backbone stages, or () to derive them from `depth`.
      width: Channel count of the first backbone stage.
      min_level: First pyramid level.
      max_level: Last pyramid level, inclusive.
      head_width: Channel count of the pyramid and of both heads.
      head_depth: Number of hidden layers in each head.
      anchor_scale: Size of the smallest anchor of a level, in strides.
      anchor_octaves: Number of anchor sizes per level.
      anchor_ratios: Anchor aspect ratios, height divided by width.
      positive_iou: An anchor is positive if its IoU with an object is at least this.
      negative_iou: An anchor is negative if its IoU with every object is below this.
      force_best_anchor: Whether the best anchor of each object is positive regardless of its IoU.
      ignore_outside_anchors: Whether anchors whose center lies outside the input image are excluded from the loss, as
        in keras-retinanet. They exist where the image size is not a multiple of a level's stride.
      loss: The classification loss. "cross_entropy" is unweighted, and ignores the following three fields. The
        α-balanced cross-entropy is "focal" with `gamma=0`.
      alpha_object: Focal loss weight of the positive targets.
      alpha_background: Focal loss weight of the negative targets.
      gamma: Focusing parameter of the focal loss.
    """

    kind: Literal["retinanet"] = "retinanet"
    pretrained: str = "timm/resnet50.tv_in1k"
    norm: NormKind = "frozen"
    backbone: AnyBackboneSettings = ResNetSettings()
    depth: ResNetDepth = 50
    blocks: tuple[PositiveInt, ...] = ()
    width: PositiveInt = 64
    min_level: Annotated[int, Field(ge=2, le=5)] = 3
    max_level: Annotated[int, Field(ge=2, le=7)] = 7
    head_width: PositiveInt = 256
    head_depth: NonNegativeInt = 4
    anchor_scale: PositiveFloat = 4.0
    anchor_octaves: PositiveInt = 3
    anchor_ratios: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.5, 1.0, 2.0)
    positive_iou: Annotated[float, Field(gt=0, le=1)] = 0.5
    negative_iou: Annotated[float, Field(gt=0, le=1)] = 0.4
    force_best_anchor: bool = True
    ignore_outside_anchors: bool = False
    loss: Literal["focal", "cross_entropy"] = "focal"
    alpha_object: Fraction = 1.0
    alpha_background: Fraction = 0.25
    gamma: NonNegativeFloat = 2.0

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.min_level > self.max_level:
            raise ValueError(f"min_level must be <= max_level, got {self.min_level} and {self.max_level}")
        if len(self.blocks) not in (0, 4):
            raise ValueError(f"blocks must have 4 entries, or be () to derive them from depth, got {self.blocks}")
        if self.negative_iou > self.positive_iou:
            raise ValueError(f"negative_iou must be <= positive_iou, got {self.negative_iou} and {self.positive_iou}")
        return self

    @property
    def anchors_per_position(self) -> int:
        """The number of anchors at each spatial position of a pyramid level."""
        return self.anchor_octaves * len(self.anchor_ratios)

    @property
    def backbone_stages(self) -> Stages:
        return Stages(
            blocks=self.blocks or BLOCKS_BY_DEPTH[self.depth],
            width=self.width,
            norm=self.norm,
            frozen=self.frozen_stages,
            bottleneck=has_bottlenecks(self.depth),
        )

    def get_architecture_overrides(self, architecture: Architecture) -> dict[str, Any]:
        overrides = {"backbone.kind": architecture.kind, "width": architecture.width}
        if architecture.kind == "resnet":
            return {**overrides, "depth": architecture.depth, "blocks": ()}
        return {**overrides, "blocks": architecture.blocks}

    def class_columns(self, num_classes: int) -> dict[str, np.ndarray]:
        return {"class_head/out": np.tile(np.arange(num_classes), self.anchors_per_position)}

    def build(self, num_classes: int, dtype: DTypeLike = jnp.float32) -> Detector:
        return RetinaNet(self, num_classes, dtype)


class RetinaNet(Detector):
    """RetinaNet. A subclass can override `class_loss` or `box_loss`.

    The box head accounts for a third of the FLOPs, and most of its outputs are unused: the loss reads only those of
    positive anchors, and inference only those of high-scoring anchors. It is therefore evaluated sparsely, in small
    windows around these anchors.
    """

    settings: RetinaNetSettings

    def setup(self) -> None:
        settings = self.settings
        self.backbone = settings.backbone.build(settings.backbone_stages)
        self.pyramid = FeaturePyramid(settings.head_width, settings.min_level, settings.max_level)
        make_head = partial(
            RetinaNetHead, width=settings.head_width, depth=settings.head_depth, fast_paths=self.fast_paths
        )
        prior_logit = math.log(_PRIOR_PROBABILITY / (1 - _PRIOR_PROBABILITY))
        num_anchors = settings.anchors_per_position
        self.class_head = make_head(num_outputs=num_anchors * self.num_classes, output_bias=prior_logit)
        self.box_head = make_head(num_outputs=num_anchors * 4, output_bias=0.0)

    def __call__(self, images: Images, train: bool) -> tuple[list[Array], list[Array], Array]:
        """Runs the backbone, the pyramid and the class head.

        Args:
          images: Pixels [B, H, W].
          train: Whether to run in training mode.

        Returns:
          The feature map [B, h, w, head_width] of each level, the class logits
          [B, h, w, anchors_per_position * num_classes] of each level, and the anchors [A, 4].
        """
        pyramid = self.pyramid(self.backbone(self.normalize_pixels(images.pixels), train))
        level_anchors = [
            anchors.generate_grid_anchors(features.shape[1:3], 2**level, compute_anchor_shapes(self.settings, level))
            for level, features in pyramid.items()
        ]
        feature_maps = list(pyramid.values())
        level_logits = [self.class_head(features) for features in feature_maps]
        return feature_maps, level_logits, jnp.concatenate(level_anchors)

    def loss(self, images: Images, targets: Targets, train: bool) -> Losses:
        feature_maps, level_logits, anchors_xyxy = self(images, train)
        image_hw = images.pixels.shape[1:]
        match = jax.vmap(partial(assign_anchors, self.settings, anchors_xyxy, image_hw))(targets)
        offsets = self._predict_positive_offsets(feature_maps, match, num_objects=targets.labels.shape[1])
        logits = _concatenate_levels(level_logits, self.num_classes)
        logits = materialize(logits, optimized=is_fast_path_enabled(self, "convolutions"))
        return jax.vmap(partial(self.compute_image_loss, anchors_xyxy))(logits, offsets, targets, match)

    @nn.nowrap
    def compute_image_loss(
        self, anchors_xyxy: Array, logits: Array, offsets: Array, targets: Targets, match: Match
    ) -> Losses:
        """Computes the loss terms of one image, normalized by its number of positive anchors.

        Args:
          anchors_xyxy: [A, 4].
          logits: [A, num_classes] class logits.
          offsets: [A, 4] outputs of the box head.
          targets: Boxes [M, 4] and labels [M].
          match: The assignment of each anchor.

        Returns:
          The scalar terms "class" and "box".
        """
        target_classes = jax.nn.one_hot(targets.labels[match.object_index], self.num_classes) * match.positive[:, None]
        class_loss = self.class_loss(logits, target_classes) * (match.positive | match.negative)
        box_loss = self.box_loss(offsets, anchors_xyxy, targets.boxes_xyxy[match.object_index]) * match.positive
        num_positives = jnp.maximum(match.positive.sum(), 1)
        return {"class": class_loss.sum() / num_positives, "box": box_loss.sum() / num_positives}

    @nn.nowrap
    def class_loss(self, logits: Array, wanted: Array) -> Array:
        """Computes the classification loss of each anchor of one image. The default follows `settings.loss`.

        Args:
          logits: [A, num_classes] sigmoid logits.
          wanted: [A, num_classes] targets: one-hot for a positive anchor, and all 0 for any other.

        Returns:
          [A] losses. Anchors that are neither positive nor negative are multiplied by 0, so every value must be finite.
        """
        settings = self.settings
        is_object = wanted > 0
        if settings.loss == "focal":
            loss = losses.focal_loss(
                logits, is_object, settings.alpha_object, settings.alpha_background, settings.gamma
            )
        else:
            loss = losses.focal_loss(logits, is_object, alpha_object=1.0, alpha_background=1.0, gamma=0.0)
        return loss.sum(axis=-1)

    @nn.nowrap
    def box_loss(self, offsets: Array, anchors_xyxy: Array, wanted_xyxy: Array) -> Array:
        """Computes the box regression loss of each anchor of one image. The default is smooth L1 on the offsets.

        Args:
          offsets: [A, 4] outputs of the box head, valid only for positive anchors. `moved` decodes them to boxes.
          anchors_xyxy: [A, 4] in pixels.
          wanted_xyxy: [A, 4] target boxes: the box of the matched object.

        Returns:
          [A] losses. Anchors that are not positive are multiplied by 0, so every value must be finite.
        """
        target_offsets = boxes.encode_corner_offsets(wanted_xyxy, anchors_xyxy, _OFFSET_STD)
        return losses.smooth_l1(offsets - target_offsets, _SMOOTH_L1_SIGMA).sum(axis=-1)

    def candidates(self, images: Images, fast: bool) -> ScoredBoxes:
        feature_maps, level_logits, anchors_xyxy = self(images, False)
        logits = _concatenate_levels(level_logits, self.num_classes)
        offsets = self._predict_candidate_offsets(feature_maps, level_logits)
        # The sigmoid is monotonic, so it is applied only to the selected logits.
        candidates = select_top_k_detections(moved(anchors_xyxy, offsets), logits, _MAX_CANDIDATES)
        scores = jax.nn.sigmoid(candidates.scores)
        # Candidates below `min_score` become padding, because their offsets may not have been computed.
        return candidates._replace(scores=jnp.where(scores < self.settings.min_score, 0.0, scores))

    def compute_heatmap(self, images: Images) -> Array:
        """Returns the highest class score [B, H, W] over all anchors and levels, interpolated between the anchors."""
        _, level_logits, _ = self(images, False)
        scores_by_level = dict(enumerate(map(jax.nn.sigmoid, level_logits), start=self.settings.min_level))
        return render_anchor_scores(scores_by_level, images.pixels.shape[1:])

    def _predict_positive_offsets(self, feature_maps: list[Array], match: Match, num_objects: int) -> Array:
        """Returns the box offsets [B, A, 4], which are valid only for the positive anchors."""
        window_size = compute_positive_window_size(self.settings)
        anchor_counts = [math.prod(x.shape[1:3]) * self.settings.anchors_per_position for x in feature_maps]
        level_starts = np.cumsum(anchor_counts[:-1], dtype=int)
        level_assignments = jnp.split(jnp.where(match.positive, match.object_index, -1), level_starts, axis=1)
        object_indices = jnp.arange(num_objects)[:, None, None, None]
        level_offsets = []
        for features, assignment in zip(feature_maps, level_assignments, strict=True):
            batch_size, height, width, _ = features.shape
            object_masks = (assignment.reshape(batch_size, 1, height, width, -1) == object_indices).any(axis=-1)
            level_offsets.append(self.box_head.apply_to_objects(features, object_masks, window_size))
        return _concatenate_levels(level_offsets, 4)

    def _predict_candidate_offsets(self, feature_maps: list[Array], level_logits: list[Array]) -> Array:
        """Returns the box offsets [B, A, 4], which are valid only for the anchors that reach `min_score`."""
        if self.settings.min_score == 0:
            return _concatenate_levels([self.box_head(features) for features in feature_maps], 4)
        # Slightly below `min_score`, so that rounding cannot keep a box whose offsets were not computed.
        score_threshold = 0.999 * self.settings.min_score
        masks = [jax.nn.sigmoid(logits.max(axis=-1)) >= score_threshold for logits in level_logits]
        level_offsets = [
            self.box_head.apply_to_mask(features, mask) for features, mask in zip(feature_maps, masks, strict=True)
        ]
        return _concatenate_levels(level_offsets, 4)


def assign_anchors(
    settings: RetinaNetSettings, anchors_xyxy: Array, image_hw: tuple[int, ...], targets: Targets
) -> Match:
    """Matches `anchors_xyxy` [A, 4] to the `targets` of one image of size `image_hw`, by the rules of `settings`."""
    is_outside = None
    if settings.ignore_outside_anchors:
        height, width = image_hw
        # Centers are whole pixels. Rounding removes the float32 error of those that lie exactly on the border.
        is_outside = (boxes.compute_center_xy(anchors_xyxy).round() >= jnp.array([width, height])).any(axis=-1)
    return match_anchors(
        anchors_xyxy,
        targets,
        positive_iou=settings.positive_iou,
        negative_iou=settings.negative_iou,
        force_best=settings.force_best_anchor,
        excluded=is_outside,
    )


def moved(anchors_xyxy: Array, offsets: Array) -> Array:
    """Decodes the outputs of the box head to boxes.

    Args:
      anchors_xyxy: [..., 4] in pixels.
      offsets: [..., 4] normalized corner offsets.

    Returns:
      [..., 4] xyxy boxes in pixels.
    """
    return boxes.decode_corner_offsets(offsets, anchors_xyxy, _OFFSET_STD)


def _concatenate_levels(level_outputs: list[Array], outputs_per_anchor: int) -> Array:
    """Concatenates the head outputs [B, h, w, anchors * outputs_per_anchor] of all levels to [B, A, outputs]."""
    return jnp.concatenate([x.reshape(len(x), -1, outputs_per_anchor) for x in level_outputs], axis=1)


def compute_positive_window_size(settings: RetinaNetSettings) -> int:
    """Returns the side length, in feature map positions, of a square that contains an object's positive anchors.

    The bound holds on every level. At IoU t, the centers of a box and of an anchor with side a are at most
    a (1 − t) / 2t apart. The best anchor of an object either reaches that IoU too, or is its only positive anchor.
    """
    max_anchor_side = compute_anchor_shapes(settings, level=0).max()
    return int(max_anchor_side * (1 - settings.positive_iou) / settings.positive_iou + 1e-3) + 1


def compute_anchor_shapes(settings: RetinaNetSettings, level: int) -> np.ndarray:
    """Returns the widths and heights [anchors_per_position, 2] of the anchors of a pyramid `level`, in pixels."""
    num_sizes = settings.anchor_octaves
    sizes_px = [settings.anchor_scale * 2 ** (level + index / num_sizes) for index in range(num_sizes)]
    return anchors.generate_anchor_shapes(sizes_px, settings.anchor_ratios)
