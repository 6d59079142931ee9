"""Faster R-CNN on VGG16, with online hard example mining (OHEM) among the proposals of each image.

In shapes, A is the number of anchors, R the number of regions of interest (RoIs), and M the padded number of objects.
"""

from functools import partial
from typing import Annotated, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from thz_jax.detectors.interface import Detector, DetectorSettings, Losses, select_top_k_detections
from thz_jax.nets.layers import Conv, NormKind
from thz_jax.nets.vgg import PRETRAINED_HEAD_WIDTH, ROI_OUTPUT_SIZE, Vgg, VggHead
from thz_jax.ops import anchors, boxes, losses
from thz_jax.ops.matching import match_anchors
from thz_jax.ops.nms import nms
from thz_jax.ops.roi_pool import roi_pool
from thz_jax.structures.batch import Images, ScoredBoxes, Targets
from thz_jax.structures.schema import Fraction

_STRIDE_PX = 16
_RPN_POSITIVE_IOU = 0.7
_RPN_NEGATIVE_IOU = 0.3
_RPN_ANCHORS_PER_IMAGE = 256
_RPN_PRE_NMS_TOP_K = 6000
_RPN_NMS_IOU = 0.7
_ROI_FOREGROUND_IOU = 0.5
_ROI_FOREGROUND_FRACTION = 0.25
_ROI_DELTA_STD = (0.1, 0.1, 0.2, 0.2)
_OHEM_NMS_IOU = 0.7
_MAX_CANDIDATES = 1000


class FasterRcnnSettings(DetectorSettings):
    """Config of Faster R-CNN.

    Attributes:
      norm: "frozen" selects VGG16, which has no normalization, and "batch" selects `vgg16_bn`.
      width: Channel count of the first backbone stage.
      blocks: Number of convolutions in each backbone stage.
      head_width: Size of the two fully connected layers. They receive pretrained weights only at 4096.
      dropout: Dropout rate after these layers.
      anchor_sizes: Square roots of the anchor areas, in pixels.
      anchor_ratios: Anchor aspect ratios, height divided by width.
      proposals: Number of proposals per image after NMS.
      regions: Number of RoIs per image that are sampled for the loss.
      ohem: Whether to sample the RoIs with the highest loss. Otherwise they are sampled at random.
    """

    kind: Literal["faster_rcnn"] = "faster_rcnn"
    pretrained: str = "timm/vgg16.tv_in1k"
    norm: NormKind = "frozen"
    frozen_stages: NonNegativeInt = 2
    nms_iou: Fraction = 0.3
    min_score: Fraction = 0.005
    width: PositiveInt = 64
    blocks: Annotated[tuple[PositiveInt, ...], Field(min_length=5, max_length=5)] = (2, 2, 3, 3, 3)
    head_width: PositiveInt = PRETRAINED_HEAD_WIDTH
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    anchor_sizes: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (32.0, 64.0, 128.0)
    anchor_ratios: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.5, 1.0, 2.0)
    proposals: PositiveInt = 300
    regions: PositiveInt = 64
    ohem: bool = True

    @property
    def pretrained_modules(self) -> tuple[str, ...]:
        return ("backbone", "head") if self.head_width == PRETRAINED_HEAD_WIDTH else ("backbone",)

    def class_columns(self, num_classes: int) -> dict[str, np.ndarray]:
        class_indices = np.arange(-1, num_classes)  # the background comes first
        return {"class_out": class_indices, "box_out": class_indices.repeat(4)}

    def build(self, num_classes: int, dtype: DTypeLike = jnp.float32) -> Detector:
        return FasterRcnn(self, num_classes, dtype)


class RpnOutputs(NamedTuple):
    """The outputs of the first stage.

    Attributes:
      objectness_logits: [B, A].
      deltas: [B, A, 4] box deltas.
      anchors_xyxy: [A, 4].
    """

    objectness_logits: Array
    deltas: Array
    anchors_xyxy: Array


class LabeledRois(NamedTuple):
    """The RoIs of an image with their training targets.

    Attributes:
      boxes_xyxy: [R, 4].
      valid: [R] False for padding and for ignored RoIs.
      labels: [R] 0 for the background, and otherwise the class index plus 1.
      target_deltas: [R, 4] box deltas to the matched object, normalized by their standard deviations.
    """

    boxes_xyxy: Array
    valid: Array
    labels: Array
    target_deltas: Array


class RpnHead(nn.Module):
    """The region proposal network (RPN): [B, H, W, C] → objectness logits [B, A] and box deltas [B, A, 4]."""

    anchors_per_position: int

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        conv = partial(Conv, bias=0.0, kernel_init=nn.initializers.normal(0.01))
        x = nn.relu(conv(x.shape[-1], name="conv")(x)).astype(jnp.float32)
        # The original has a two-class softmax, which equals the sigmoid of the difference between its logits.
        softmax_logits = conv(2 * self.anchors_per_position, kernel=1, name="object")(x).reshape(len(x), -1, 2)
        objectness_logits = softmax_logits[..., 1] - softmax_logits[..., 0]
        deltas = conv(4 * self.anchors_per_position, kernel=1, name="box")(x).reshape(len(x), -1, 4)
        return objectness_logits, deltas


class FasterRcnn(Detector):
    """Faster R-CNN. Its loss terms are "proposal" for the RPN and "region" for the RoI head."""

    settings: FasterRcnnSettings

    def setup(self) -> None:
        settings = self.settings
        self.backbone = Vgg(
            blocks=settings.blocks,
            width=settings.width,
            batch_norm=settings.norm == "batch",
            frozen_stages=settings.frozen_stages,
        )
        self.rpn = RpnHead(anchors_per_position=len(settings.anchor_sizes) * len(settings.anchor_ratios))
        self.head = VggHead(width=settings.head_width, dropout_rate=settings.dropout)
        self.class_out = nn.Dense(1 + self.num_classes, kernel_init=nn.initializers.normal(0.01))
        self.box_out = nn.Dense(4 * (1 + self.num_classes), kernel_init=nn.initializers.normal(0.001))

    def loss(self, images: Images, targets: Targets, train: bool) -> Losses:
        features, rpn_outputs = self._run_first_stage(images, train)
        proposal_loss = jax.vmap(partial(rpn_loss, rpn_outputs.anchors_xyxy))(
            rpn_outputs.objectness_logits, rpn_outputs.deltas, targets
        )
        proposals_xyxy, proposal_valid = jax.lax.stop_gradient(self._generate_proposals(images, rpn_outputs))
        rois = jax.vmap(label_rois)(proposals_xyxy, proposal_valid, targets)

        sampled_indices, sampled_valid = self._sample_rois(features, rois, train)
        gather_rois = jax.vmap(lambda image_field, indices: image_field[indices])
        sampled_rois = LabeledRois(*(gather_rois(field, sampled_indices) for field in rois))
        logits, deltas = self._run_second_stage(features, sampled_rois.boxes_xyxy, train)
        per_roi_loss = roi_loss(logits, deltas, sampled_rois)
        region_loss = (per_roi_loss * sampled_valid).sum(axis=1) / jnp.maximum(sampled_valid.sum(axis=1), 1)
        return {"proposal": proposal_loss, "region": region_loss}

    def candidates(self, images: Images, fast: bool) -> ScoredBoxes:
        features, rpn_outputs = self._run_first_stage(images, train=False)
        proposals_xyxy, valid = self._generate_proposals(images, rpn_outputs)
        logits, deltas = self._run_second_stage(features, proposals_xyxy, train=False)
        # Index 0 of the class axis is the background.
        boxes_xyxy = boxes.decode_box_deltas(deltas[:, :, 1:] * jnp.array(_ROI_DELTA_STD), proposals_xyxy[:, :, None])
        scores = jax.nn.softmax(logits)[..., 1:] * valid[..., None]
        return select_top_k_detections(boxes_xyxy, scores, _MAX_CANDIDATES)

    def _run_first_stage(self, images: Images, train: bool) -> tuple[Array, RpnOutputs]:
        """Returns the backbone feature map [B, h, w, C] and the outputs of the RPN."""
        features = self.backbone(self.normalize_pixels(images.pixels), train)
        objectness_logits, deltas = self.rpn(features)
        shapes_wh = anchors.generate_anchor_shapes(self.settings.anchor_sizes, self.settings.anchor_ratios)
        anchors_xyxy = anchors.generate_grid_anchors(features.shape[1:3], _STRIDE_PX, shapes_wh)
        return features, RpnOutputs(objectness_logits=objectness_logits, deltas=deltas, anchors_xyxy=anchors_xyxy)

    def _generate_proposals(self, images: Images, rpn_outputs: RpnOutputs) -> tuple[Array, Array]:
        """Returns the proposals [B, settings.proposals, 4] and a mask that is False for padding."""
        select = partial(
            select_proposals,
            anchors_xyxy=rpn_outputs.anchors_xyxy,
            image_hw=images.pixels.shape[1:],
            num_proposals=self.settings.proposals,
        )
        return jax.vmap(select)(rpn_outputs.objectness_logits, rpn_outputs.deltas)

    def _run_second_stage(self, features: Array, rois_xyxy: Array, train: bool) -> tuple[Array, Array]:
        """Returns class logits [B, R, 1 + num_classes] and box deltas [B, R, 1 + num_classes, 4] for RoIs [B, R, 4]."""
        batch_size, num_rois, _ = rois_xyxy.shape
        pooled = jax.vmap(partial(roi_pool, stride_px=_STRIDE_PX, output_size=ROI_OUTPUT_SIZE))(features, rois_xyxy)
        x = self.head(pooled.reshape(-1, *pooled.shape[2:]), train).astype(jnp.float32)
        logits = self.class_out(x).reshape(batch_size, num_rois, -1)
        deltas = self.box_out(x).reshape(batch_size, num_rois, -1, 4)
        return logits, deltas

    def _sample_rois(self, features: Array, rois: LabeledRois, train: bool) -> tuple[Array, Array]:
        """Returns the indices [B, settings.regions] of the RoIs to train on, and a mask that is False for padding."""
        num_samples = self.settings.regions
        if self.settings.ohem:
            logits, deltas = self._run_second_stage(features, rois.boxes_xyxy, train=False)
            per_roi_loss = jax.lax.stop_gradient(roi_loss(logits, deltas, rois))
            return jax.vmap(partial(sample_hard_rois, num_samples=num_samples))(rois, per_roi_loss)
        batch_size, num_rois = rois.valid.shape
        if train:
            random_values = jax.random.uniform(self.make_rng("sampling"), (batch_size, num_rois))
        else:
            # All images use the same values, so that the loss of an image does not depend on its batch.
            shared_values = jax.random.uniform(jax.random.key(0), (1, num_rois))
            random_values = jnp.broadcast_to(shared_values, (batch_size, num_rois))
        return jax.vmap(partial(sample_random_rois, num_samples=num_samples))(rois, random_values)


def rpn_loss(anchors_xyxy: Array, objectness_logits: Array, deltas: Array, targets: Targets) -> Array:
    """Computes the RPN loss of one image: its expectation over samples of 256 anchors, at most half of them positive.

    Args:
      anchors_xyxy: [A, 4].
      objectness_logits: [A].
      deltas: [A, 4] predicted box deltas.
      targets: Boxes [M, 4] and labels [M].

    Returns:
      The scalar sum of the objectness loss and the box loss.
    """
    match = match_anchors(anchors_xyxy, targets, positive_iou=_RPN_POSITIVE_IOU, negative_iou=_RPN_NEGATIVE_IOU)
    num_positives = jnp.minimum(match.positive.sum(), _RPN_ANCHORS_PER_IMAGE // 2)
    num_negatives = jnp.minimum(match.negative.sum(), _RPN_ANCHORS_PER_IMAGE - num_positives)
    target_deltas = boxes.encode_box_deltas(targets.boxes_xyxy[match.object_index], anchors_xyxy)
    per_anchor_loss = optax.sigmoid_binary_cross_entropy(objectness_logits, match.positive)
    per_anchor_loss += losses.smooth_l1(deltas - target_deltas, sigma=3.0).sum(axis=-1) * match.positive

    def compute_mean_loss(mask: Array) -> Array:
        return (per_anchor_loss * mask).sum() / jnp.maximum(mask.sum(), 1)

    total_loss = num_positives * compute_mean_loss(match.positive) + num_negatives * compute_mean_loss(match.negative)
    return total_loss / jnp.maximum(num_positives + num_negatives, 1)


def select_proposals(
    objectness_logits: Array, deltas: Array, *, anchors_xyxy: Array, image_hw: tuple[int, ...], num_proposals: int
) -> tuple[Array, Array]:
    """Decodes the highest-scoring anchors of one image, clips them to the image, and applies NMS.

    Args:
      objectness_logits: [A].
      deltas: [A, 4] predicted box deltas.
      anchors_xyxy: [A, 4].
      image_hw: Height and width of the image.
      num_proposals: Length of the outputs.

    Returns:
      The proposals [num_proposals, 4], and a mask [num_proposals] that is False for padding.
    """
    height, width = image_hw
    num_candidates = min(_RPN_PRE_NMS_TOP_K, len(objectness_logits))
    _, top_indices = jax.lax.top_k(objectness_logits, num_candidates)
    boxes_xyxy = boxes.decode_box_deltas(deltas[top_indices], anchors_xyxy[top_indices])
    boxes_xyxy = boxes_xyxy.clip(0, jnp.array([width, height, width, height]))
    # NMS runs on ranks, because the sigmoid of an extreme logit rounds to 0 or 1.
    is_too_small = (boxes.compute_size_wh(boxes_xyxy) < 1).any(axis=-1)
    rank_scores = jnp.where(is_too_small, 0.0, jnp.arange(num_candidates, 0, -1.0))
    kept_indices, kept_scores = nms(
        boxes_xyxy,
        rank_scores,
        groups=jnp.zeros(num_candidates, int),
        iou_threshold=_RPN_NMS_IOU,
        max_outputs=num_proposals,
    )
    return jnp.where(kept_scores[:, None] > 0, boxes_xyxy[kept_indices], anchors_xyxy[0]), kept_scores > 0


def label_rois(proposals_xyxy: Array, proposal_valid: Array, targets: Targets) -> LabeledRois:
    """Appends the ground-truth boxes to the proposals of one image, and assigns the training targets.

    Args:
      proposals_xyxy: [P, 4].
      proposal_valid: [P] False for padding.
      targets: Boxes [M, 4] and labels [M].

    Returns:
      P + M RoIs. One that matches an ignored box and no valid object is invalid.
    """
    rois_xyxy = jnp.concatenate([proposals_xyxy, targets.boxes_xyxy])
    ious = boxes.pairwise_iou(targets.boxes_xyxy, rois_xyxy)
    valid_ious = ious * targets.valid[:, None]
    object_index = valid_ious.argmax(axis=0)
    is_foreground = valid_ious.max(axis=0) >= _ROI_FOREGROUND_IOU
    matches_ignored = (ious * targets.ignored[:, None]).max(axis=0) >= _ROI_FOREGROUND_IOU
    return LabeledRois(
        boxes_xyxy=rois_xyxy,
        valid=jnp.concatenate([proposal_valid, targets.valid]) & (is_foreground | ~matches_ignored),
        labels=jnp.where(is_foreground, targets.labels[object_index] + 1, 0),
        target_deltas=boxes.encode_box_deltas(targets.boxes_xyxy[object_index], rois_xyxy) / jnp.array(_ROI_DELTA_STD),
    )


def roi_loss(logits: Array, deltas: Array, rois: LabeledRois) -> Array:
    """Computes the cross-entropy of each RoI, plus the box loss of its target class if it is foreground.

    Args:
      logits: [..., R, 1 + num_classes].
      deltas: [..., R, 1 + num_classes, 4].
      rois: The targets, [..., R].

    Returns:
      [..., R] losses.
    """
    class_deltas = jnp.take_along_axis(deltas, rois.labels[..., None, None], axis=-2)[..., 0, :]
    box_loss = losses.smooth_l1(class_deltas - rois.target_deltas, sigma=1.0).sum(axis=-1) * (rois.labels > 0)
    return optax.softmax_cross_entropy_with_integer_labels(logits, rois.labels) + box_loss


def sample_hard_rois(rois: LabeledRois, per_roi_loss: Array, num_samples: int) -> tuple[Array, Array]:
    """Samples the RoIs of one image by OHEM: per-label NMS with the loss as the score.

    Args:
      rois: R RoIs.
      per_roi_loss: [R].
      num_samples: Length of the outputs.

    Returns:
      The indices [num_samples] by descending loss, and a mask [num_samples] that is False for padding.
    """
    scores = jnp.where(rois.valid, jnp.maximum(per_roi_loss, 1e-30), 0)
    indices, kept_scores = nms(
        rois.boxes_xyxy, scores, groups=rois.labels, iou_threshold=_OHEM_NMS_IOU, max_outputs=num_samples
    )
    return indices, kept_scores > 0


def sample_random_rois(rois: LabeledRois, random_values: Array, num_samples: int) -> tuple[Array, Array]:
    """Samples the RoIs of one image at random: up to a quarter foreground, and the remainder background.

    Args:
      rois: R RoIs.
      random_values: [R] uniform in [0, 1). Higher values are sampled first.
      num_samples: Length of the outputs. It is capped at R.

    Returns:
      The indices [num_samples], and a mask [num_samples] that is False for padding.
    """
    is_foreground = rois.valid & (rois.labels > 0)
    is_background = rois.valid & (rois.labels == 0)
    foreground_rank = jnp.argsort(jnp.argsort(jnp.where(is_foreground, -random_values, 1)))
    max_foreground = max(1, int(num_samples * _ROI_FOREGROUND_FRACTION))
    # The priority is 3 for sampled foreground, in [1, 2) for background, and 0 for all other RoIs.
    priorities = jnp.where(is_foreground & (foreground_rank < max_foreground), 3, (1 + random_values) * is_background)
    top_priorities, indices = jax.lax.top_k(priorities, min(num_samples, len(random_values)))
    return indices, top_priorities > 0
