"""YOLOv3 and YOLOv4.

In shapes, A is the number of anchors of all levels, and M the padded number of objects per image.
"""

import math
from functools import partial
from typing import Annotated, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from thz_jax.detectors.interface import Detector, DetectorSettings, Losses, select_top_k_detections
from thz_jax.nets.darknet import Activation, Darknet
from thz_jax.nets.layers import Conv
from thz_jax.nets.yolo_necks import YoloNeck
from thz_jax.ops import anchors, boxes
from thz_jax.ops.heatmaps import render_anchor_scores
from thz_jax.ops.matching import match_shapes
from thz_jax.structures.batch import Images, ScoredBoxes, Targets
from thz_jax.structures.schema import Fraction

_LEVELS = (3, 4, 5)
_ANCHORS_PER_LEVEL = 3
_NUM_ANCHOR_SHAPES = len(_LEVELS) * _ANCHORS_PER_LEVEL
_NUM_CLASS_AGNOSTIC_OUTPUTS = 5
"""The outputs of an anchor are two center logits, two log scales, the objectness logit, and then the class logits."""
_PRIOR_PROBABILITY = 0.001
_MAX_CANDIDATES = 1000
_MAX_LOG_SCALE = 6.0
_V4_SCALE_XY_BY_LEVEL = {3: 1.2, 4: 1.1, 5: 1.05}
"""Above 1, so that a center on the border of its grid cell does not require an infinite logit."""
_V4_POSITIVE_SHAPE_IOU = 0.213
V3_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
V4_ANCHORS = (12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401)


class YoloSettings(DetectorSettings):
    """Config of YOLOv3 and YOLOv4.

    Attributes:
      kind: "yolov4" adds CSP connections, SPP and PAN, the CIoU loss, and multiple positive anchors per object.
      width: Channel count of the stem.
      blocks: Number of residual blocks in each backbone stage.
      neck_depth: Number of convolutions in each stack of the neck.
      activation: Activation of the backbone.
      anchors: Nine (width, height) pairs in pixels, flattened and sorted by size, or () to compute them by k-means.
      ignore_iou: An anchor is not trained as background if the IoU of its predicted box with an object exceeds this.
      drop_block: DropBlock rate after each of the last two backbone stages.
    """

    kind: Literal["yolov3", "yolov4"] = "yolov3"
    nms_iou: Fraction = 0.45
    min_score: Fraction = 0.005
    width: Annotated[int, Field(ge=2)] = 32
    blocks: Annotated[tuple[PositiveInt, ...], Field(min_length=5, max_length=5)] = (1, 2, 8, 8, 4)
    neck_depth: Literal[1, 3, 5] = 5
    activation: Activation = "leaky"
    anchors: tuple[PositiveFloat, ...] = V3_ANCHORS
    ignore_iou: Fraction = 0.7
    drop_block: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @model_validator(mode="after")
    def _check_anchor_count(self) -> Self:
        if len(self.anchors) not in (0, 2 * _NUM_ANCHOR_SHAPES):
            raise ValueError(
                f"anchors must have {2 * _NUM_ANCHOR_SHAPES} values ({_NUM_ANCHOR_SHAPES} width, height pairs, "
                f"smallest first), or be () for k-means, got {len(self.anchors)} values"
            )
        return self

    def fitted_to(self, sizes_wh: np.ndarray) -> Self:
        if self.anchors:
            return self
        shapes_wh = anchors.cluster_anchor_shapes(sizes_wh, _NUM_ANCHOR_SHAPES)
        return self.model_copy(update={"anchors": tuple(shapes_wh.ravel().tolist())})

    def class_columns(self, num_classes: int) -> dict[str, np.ndarray]:
        anchor_columns = np.concatenate([np.full(_NUM_CLASS_AGNOSTIC_OUTPUTS, -1), np.arange(num_classes)])
        return {f"out{level}": np.tile(anchor_columns, _ANCHORS_PER_LEVEL) for level in _LEVELS}

    def build(self, num_classes: int, dtype: DTypeLike = jnp.float32) -> Detector:
        return Yolo(self, num_classes, dtype)


class AnchorGrid(NamedTuple):
    """The anchors of all levels, and the box coder of YOLO.

    Attributes:
      center_xy: [A, 2] centers of the grid cells, in pixels.
      size_wh: [A, 2] anchor widths and heights, in pixels.
      stride_px: [A, 1] side lengths of the grid cells.
      scale_xy: [A, 1] the range of the predicted center, in grid cells. Darknet calls it `scale_x_y`.
    """

    center_xy: Array
    size_wh: Array
    stride_px: Array
    scale_xy: Array

    def decode_boxes(self, relative_xy: Array, log_scale_wh: Array) -> Array:
        """Decodes one box per anchor.

        Args:
          relative_xy: [..., A, 2] position of the box center within its range, in [0, 1].
          log_scale_wh: [..., A, 2] log of the box size divided by the anchor size.

        Returns:
          [..., A, 4] xyxy boxes in pixels.
        """
        center_xy = self.center_xy + (relative_xy - 0.5) * self.scale_xy * self.stride_px
        size_wh = self.size_wh * jnp.exp(jnp.minimum(log_scale_wh, _MAX_LOG_SCALE))
        return boxes.build_from_centers(center_xy, size_wh)

    def encode_boxes(self, boxes_xyxy: Array) -> tuple[Array, Array]:
        """Inverts `decode_boxes`: returns `relative_xy` and `log_scale_wh` [..., A, 2] for `boxes_xyxy` [..., A, 4]."""
        relative_xy = (boxes.compute_center_xy(boxes_xyxy) - self.center_xy) / (self.scale_xy * self.stride_px) + 0.5
        log_scale_wh = jnp.log(boxes.compute_size_wh(boxes_xyxy) / self.size_wh)
        return relative_xy, log_scale_wh


def make_anchor_grid(settings: YoloSettings, shape_hw_by_level: dict[int, tuple[int, ...]]) -> AnchorGrid:
    """Generates the anchors of `settings` for feature maps whose heights and widths are `shape_hw_by_level`."""
    level_shapes_wh = np.reshape(settings.anchors, (len(_LEVELS), _ANCHORS_PER_LEVEL, 2)).astype(np.float32)
    level_grids = []
    for level, shapes_wh in zip(_LEVELS, level_shapes_wh, strict=True):
        anchors_xyxy = anchors.generate_grid_anchors(shape_hw_by_level[level], 2**level, shapes_wh)
        scale_xy = _V4_SCALE_XY_BY_LEVEL[level] if settings.kind == "yolov4" else 1.0
        ones = jnp.ones((len(anchors_xyxy), 1))
        level_grid = AnchorGrid(
            center_xy=boxes.compute_center_xy(anchors_xyxy),
            size_wh=boxes.compute_size_wh(anchors_xyxy),
            stride_px=ones * 2**level,
            scale_xy=ones * scale_xy,
        )
        level_grids.append(level_grid)
    return AnchorGrid(*(jnp.concatenate(field) for field in zip(*level_grids, strict=True)))


class YoloPredictions(NamedTuple):
    """The network outputs for each anchor. `yolo_loss` takes them without the batch axis.

    Attributes:
      center_logits: [B, A, 2] logits of the position of the box center within its range.
      log_scale_wh: [B, A, 2] log of the box size divided by the anchor size.
      objectness_logits: [B, A].
      class_logits: [B, A, num_classes] sigmoid logits.
    """

    center_logits: Array
    log_scale_wh: Array
    objectness_logits: Array
    class_logits: Array

    def decode_boxes(self, grid: AnchorGrid) -> Array:
        """Returns the predicted xyxy boxes [B, A, 4] in pixels, for the anchors of `grid`."""
        return grid.decode_boxes(jax.nn.sigmoid(self.center_logits), self.log_scale_wh)


class Yolo(Detector):
    """YOLOv3 or YOLOv4, depending on `settings.kind`."""

    settings: YoloSettings

    @nn.compact
    def __call__(self, images: Images, train: bool) -> tuple[YoloPredictions, AnchorGrid]:
        """Runs the network on `images` [B, H, W], and returns the predictions [B, A, ...] and their anchors."""
        settings = self.settings
        is_v4 = settings.kind == "yolov4"
        backbone = Darknet(
            blocks=settings.blocks,
            cross_stage=is_v4,
            width=settings.width,
            activation=settings.activation,
            norm_kind=settings.norm,
            frozen_stages=settings.frozen_stages,
            drop_block_rate=settings.drop_block,
            name="backbone",
        )
        neck = YoloNeck(path_aggregation=is_v4, depth=settings.neck_depth, name="neck")
        feature_maps = neck(backbone(self.normalize_pixels(images.pixels), train), train)

        outputs_per_anchor = _NUM_CLASS_AGNOSTIC_OUTPUTS + self.num_classes
        output_conv = partial(Conv, kernel=1, bias=0.0, kernel_init=nn.initializers.normal(0.01))
        level_outputs = []
        for level, features in feature_maps.items():
            x = output_conv(_ANCHORS_PER_LEVEL * outputs_per_anchor, name=f"out{level}")(features.astype(jnp.float32))
            level_outputs.append(x.reshape(len(x), -1, outputs_per_anchor))
        outputs = jnp.concatenate(level_outputs, axis=1)

        grid = make_anchor_grid(settings, {level: features.shape[1:3] for level, features in feature_maps.items()})
        predictions = YoloPredictions(
            center_logits=outputs[..., :2],
            log_scale_wh=outputs[..., 2:4],
            objectness_logits=outputs[..., 4] + math.log(_PRIOR_PROBABILITY),
            class_logits=outputs[..., _NUM_CLASS_AGNOSTIC_OUTPUTS:],
        )
        return predictions, grid

    def loss(self, images: Images, targets: Targets, train: bool) -> Losses:
        predictions, grid = self(images, train)
        image_area_px = math.prod(images.pixels.shape[1:])
        return jax.vmap(partial(yolo_loss, self.settings, grid, image_area_px))(predictions, targets)

    def candidates(self, images: Images, fast: bool) -> ScoredBoxes:
        predictions, grid = self(images, False)
        scores = jax.nn.sigmoid(predictions.objectness_logits)[..., None] * jax.nn.sigmoid(predictions.class_logits)
        return select_top_k_detections(predictions.decode_boxes(grid), scores, _MAX_CANDIDATES)

    def compute_heatmap(self, images: Images) -> Array:
        """Returns the highest objectness [B, H, W] over all anchors and levels, interpolated between the anchors."""
        predictions, _ = self(images, False)
        batch_size, height, width = images.pixels.shape
        remaining_scores = jax.nn.sigmoid(predictions.objectness_logits)
        scores_by_level = {}
        for level in _LEVELS:
            shape = (math.ceil(height / 2**level), math.ceil(width / 2**level), _ANCHORS_PER_LEVEL)
            scores, remaining_scores = jnp.split(remaining_scores, [math.prod(shape)], axis=1)
            scores_by_level[level] = scores.reshape(batch_size, *shape)
        return render_anchor_scores(scores_by_level, (height, width))


def yolo_loss(
    settings: YoloSettings, grid: AnchorGrid, image_area_px: int, predictions: YoloPredictions, targets: Targets
) -> Losses:
    """Computes the loss terms of one image, summed over its anchors. docs/papers.md lists differences from Darknet.

    Args:
      settings: Selects the matching rule, the box loss and `ignore_iou`.
      grid: The anchors.
      image_area_px: Area of the image. The box loss of an object has the weight 2 − box area / image area.
      predictions: [A, ...], without a batch axis.
      targets: Boxes [M, 4] and labels [M].

    Returns:
      The scalar terms "object", "box" and "class".
    """
    is_v4 = settings.kind == "yolov4"
    positive_iou = _V4_POSITIVE_SHAPE_IOU if is_v4 else None
    match = match_shapes(grid.center_xy, grid.size_wh, grid.stride_px, targets, positive_iou)
    pred_boxes_xyxy = predictions.decode_boxes(grid)
    target_boxes_xyxy = targets.boxes_xyxy[match.object_index]

    ious = boxes.pairwise_iou(targets.boxes_xyxy, pred_boxes_xyxy) * targets.valid[:, None]
    overlaps_object = ious.max(axis=0) > settings.ignore_iou
    object_loss = optax.sigmoid_binary_cross_entropy(predictions.objectness_logits, match.positive)
    object_loss *= match.positive | (match.negative & ~overlaps_object)

    target_classes = jax.nn.one_hot(targets.labels[match.object_index], predictions.class_logits.shape[-1])
    if is_v4:
        box_loss = 1 - boxes.complete_iou(pred_boxes_xyxy, target_boxes_xyxy)
    else:
        box_loss = _compute_v3_box_loss(grid, predictions, target_boxes_xyxy)
    size_weights = 2 - jnp.minimum(boxes.compute_area(target_boxes_xyxy) / image_area_px, 1)
    class_loss = optax.sigmoid_binary_cross_entropy(predictions.class_logits, target_classes).sum(axis=-1)
    return {
        "object": object_loss.sum(),
        "box": (size_weights * box_loss * match.positive).sum(),
        "class": (class_loss * match.positive).sum(),
    }


def _compute_v3_box_loss(grid: AnchorGrid, predictions: YoloPredictions, target_boxes_xyxy: Array) -> Array:
    """Returns [A]: the binary cross-entropy of the box center plus the L2 loss of the log scale."""
    target_xy, target_log_scale_wh = grid.encode_boxes(target_boxes_xyxy)
    target_xy = target_xy.clip(0, 1)
    # The target entropy is the minimum of the cross-entropy. If it were not subtracted, hard example mining would
    # rank a scan by the position of its objects within their grid cells.
    target_entropy = jax.scipy.special.entr(target_xy) + jax.scipy.special.entr(1 - target_xy)
    center_loss = optax.sigmoid_binary_cross_entropy(predictions.center_logits, target_xy) - target_entropy
    return (center_loss + optax.l2_loss(predictions.log_scale_wh, target_log_scale_wh)).sum(axis=-1)
