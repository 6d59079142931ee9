"""The `compact` detector: a three-stage backbone and an anchor-free head on a single feature map.

The head predicts objectness and class separately. In shapes, N is the number of points of that feature map.
"""

import math
from functools import partial
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike
from pydantic import Field, PositiveFloat, PositiveInt

from thz_jax.detectors.dense_predictions import (
    DensePredictions,
    average_teacher_outputs,
    merge_tta_predictions,
    resample_teacher_outputs,
    select_top_k_points,
)
from thz_jax.detectors.ensemble import EnsembleSettings, EnsembleTeacherOutputs
from thz_jax.detectors.feature_maps import capture_feature_maps
from thz_jax.detectors.interface import Detector, DetectorSettings, Losses, select_top_k_detections
from thz_jax.nets.architectures import Architecture
from thz_jax.nets.backbone import AnyBackboneSettings, Stages
from thz_jax.nets.layers import Conv, apply_norm, is_fast_path_enabled, upsample_like
from thz_jax.nets.resnet import ResNetSettings, has_bottlenecks
from thz_jax.ops import boxes, losses, tta
from thz_jax.ops.anchors import generate_grid_points
from thz_jax.ops.conv import map_batches
from thz_jax.ops.heatmaps import render_grid_scores
from thz_jax.ops.matching import match_points
from thz_jax.structures.batch import Images, ScoredBoxes, Targets
from thz_jax.structures.schema import Fraction

_STRIDE_PX = 8
_NUM_CLASS_AGNOSTIC_OUTPUTS = 5
"""The output channels are the objectness logit, four log distances to the box edges, and then the class logits."""
_PRIOR_PROBABILITY = 0.01
_MAX_CANDIDATES = 256
_MAX_LOG_DISTANCE = 4
_WEIGHT_PER_OBJECT = 9
_LABEL_SMOOTHING = 0.05
_DISTILLATION_WEIGHT = 4.0


class CompactSettings(DetectorSettings):
    """Config of the `compact` detector.

    Attributes:
      backbone: The backbone. The detector uses its levels 3 and 4.
      blocks: Number of blocks in the backbone stages at strides 4, 8 and 16.
      width: Channel count of the first backbone stage.
      bottleneck: Whether a ResNet backbone has bottleneck blocks.
      head_width: Channel count of the head.
      head_depth: Number of 3 × 3 convolutions in the head.
      zoom: Factor by which the network resizes its input.
      skip_rate: Stochastic depth rate of the last backbone block.
      class_boxes: Whether the head predicts a class-specific refinement of each box.
      class_exponent: The score is objectness * class probability**class_exponent. Below 1, a confident object of an
        uncertain class keeps a high score.
      view_scales: The scales of test-time augmentation (TTA). Each runs with and without a horizontal flip.
    """

    kind: Literal["compact"] = "compact"
    pretrained: str = "timm/resnet18.tv_in1k"
    min_score: Fraction = 0.005
    backbone: AnyBackboneSettings = ResNetSettings()
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt] = (2, 2, 2)
    width: PositiveInt = 64
    bottleneck: bool = False
    head_width: PositiveInt = 96
    head_depth: PositiveInt = 2
    zoom: Annotated[float, Field(ge=0.25, le=2)] = 1.0
    skip_rate: Annotated[float, Field(ge=0, lt=1)] = 0.0
    class_boxes: bool = False
    class_exponent: Annotated[float, Field(gt=0, le=1)] = 0.2
    view_scales: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.9, 1.0, 1.1)

    @property
    def has_fast_mode(self) -> bool:
        return True

    @property
    def point_stride_px(self) -> float:
        """The distance between adjacent points, in the pixels of the input before `zoom`."""
        return _STRIDE_PX / self.zoom

    @property
    def backbone_stages(self) -> Stages:
        return Stages(
            blocks=self.blocks,
            width=self.width,
            norm=self.norm,
            frozen=self.frozen_stages,
            skip_rate=self.skip_rate,
            bottleneck=self.bottleneck,
        )

    def get_architecture_overrides(self, architecture: Architecture) -> dict[str, Any]:
        return {
            "backbone.kind": architecture.kind,
            "blocks": architecture.blocks[:3],
            "width": architecture.width,
            "bottleneck": has_bottlenecks(architecture.depth),
        }

    def class_columns(self, num_classes: int) -> dict[str, np.ndarray]:
        class_indices = np.arange(num_classes)
        return {
            "out": np.concatenate([np.full(_NUM_CLASS_AGNOSTIC_OUTPUTS, -1), class_indices]),
            "class_boxes": class_indices.repeat(4),
        }

    def can_learn_from(self, teacher: DetectorSettings) -> bool:
        members = teacher.members if isinstance(teacher, EnsembleSettings) else (teacher,)
        return all(isinstance(member, CompactSettings) for member in members)

    def build(self, num_classes: int, dtype: DTypeLike = jnp.float32) -> Detector:
        return Compact(self, num_classes, dtype)


class Compact(Detector):
    """The `compact` detector. A subclass can override `object_loss`, `class_loss` or `box_loss`."""

    settings: CompactSettings

    def setup(self) -> None:
        self.backbone = self.settings.backbone.build(self.settings.backbone_stages)

    @nn.compact
    def __call__(self, images: Images, train: bool) -> tuple[DensePredictions, Array]:
        """Runs the network.

        Args:
          images: Pixels [B, H, W] and `to_scan` transforms [B, 2, 3].
          train: Whether to run in training mode.

        Returns:
          The predictions [B, N, ...] and the coordinates [N, 2] of their points, both in the pixels of `images`.
        """
        settings = self.settings
        batch_size, height, width = images.pixels.shape
        zoomed_height = round(height * settings.zoom)
        zoomed_width = round(width * settings.zoom)
        pixels = images.pixels
        if settings.zoom != 1:
            pixels = tta.resize_bilinear(pixels, (zoomed_height, zoomed_width), antialias=False)
        feature_maps = self.backbone(self.normalize_pixels(pixels), train)
        grid_hw = feature_maps[3].shape[1:3]
        inverse_zoom_xy = jnp.array([width / zoomed_width, height / zoomed_height])
        points_xy = generate_grid_points(grid_hw, _STRIDE_PX, self.backbone.first_point_px(3)) * inverse_zoom_xy

        def apply_conv_norm_relu(x: Array, kernel_size: int, name: str) -> Array:
            x = Conv(settings.head_width, kernel=kernel_size, name=name)(x)
            return nn.relu(apply_norm(x, "batch", train, name=f"{name}_norm"))

        # Hands, faces and knees resemble objects. In a crop, only the position within the scan distinguishes them.
        # "place1" and "place2" are the keys of this position embedding in stored weights.
        positions = _encode_positions(points_xy, images.to_scan).reshape(batch_size, *grid_hw, 2)
        hidden = nn.relu(Conv(32, kernel=1, bias=0.0, name="place1")(positions.astype(self.dtype)))
        embedding_init = nn.initializers.normal(0.1)
        position_embedding = Conv(settings.head_width, kernel=1, kernel_init=embedding_init, name="place2")(hidden)

        lateral3 = apply_conv_norm_relu(feature_maps[3], kernel_size=1, name="lateral3")
        lateral4 = apply_conv_norm_relu(feature_maps[4], kernel_size=1, name="lateral4")
        x = position_embedding + (lateral3 + upsample_like(lateral4, lateral3))
        for index in range(settings.head_depth):
            x = apply_conv_norm_relu(x, kernel_size=3, name=f"head{index}")

        output_conv = partial(Conv, kernel=1, bias=0.0)
        num_outputs = _NUM_CLASS_AGNOSTIC_OUTPUTS + self.num_classes
        output_layer = output_conv(num_outputs, kernel_init=nn.initializers.normal(0.01), name="out")
        outputs = output_layer(x.astype(jnp.float32)).reshape(batch_size, len(points_xy), -1)
        class_deltas = jnp.zeros((batch_size, len(points_xy), self.num_classes, 4))
        if settings.class_boxes:
            delta_layer = output_conv(4 * self.num_classes, kernel_init=nn.initializers.zeros, name="class_boxes")
            class_deltas = delta_layer(x.astype(jnp.float32)).reshape(class_deltas.shape)

        stride_px = settings.point_stride_px
        class_boxes_xyxy = _decode_boxes(outputs[..., None, 1:5] + class_deltas, points_xy[:, None], stride_px)
        boxes_xyxy = _decode_boxes(outputs[..., 1:5], points_xy, stride_px)
        predictions = DensePredictions(
            objectness_logits=outputs[..., 0] + math.log(_PRIOR_PROBABILITY),
            boxes_xyxy=boxes_xyxy,
            class_logits=outputs[..., _NUM_CLASS_AGNOSTIC_OUTPUTS:],
            class_boxes_xyxy=class_boxes_xyxy,
        )
        return predictions, points_xy

    def make_tta_input(self, images: Images, *, scale: float, flip: bool) -> tta.TtaInput:
        """Applies `tta.augment_images`. It is a module method so that the evaluation loop can memoize it by name."""
        return tta.augment_images(images, scale=scale, flip=flip)

    def loss(self, images: Images, targets: Targets, train: bool) -> Losses:
        if not train:
            # The same input as in `candidates` without TTA, so that evaluation can share one forward pass.
            images = self.make_tta_input(images, scale=1.0, flip=False).images
        predictions, points_xy = self(images, train)
        return jax.vmap(partial(self.compute_image_loss, points_xy))(predictions, targets)

    @nn.nowrap
    def compute_image_loss(self, points_xy: Array, predictions: DensePredictions, targets: Targets) -> Losses:
        """Computes the loss terms of one image. Every object has the same total weight, regardless of its size.

        Args:
          points_xy: [N, 2] in pixels.
          predictions: [N, ...], without a batch axis.
          targets: Boxes [M, 4] and labels [M].

        Returns:
          The scalar terms "object", "box" and "class".
        """
        match = match_points(points_xy, targets, min_radius_px=self.settings.point_stride_px)
        object_indices = jnp.arange(len(targets.labels))[:, None]
        points_per_object = (match.positive & (match.object_index == object_indices)).sum(axis=1)
        positive_weights = match.positive * _WEIGHT_PER_OBJECT / jnp.maximum(points_per_object, 1)[match.object_index]

        target_boxes_xyxy = targets.boxes_xyxy[match.object_index]
        quality = match.positive * jax.lax.stop_gradient(boxes.iou(predictions.boxes_xyxy, target_boxes_xyxy))
        object_loss = self.object_loss(predictions.objectness_logits, quality) * (positive_weights + match.negative)

        target_classes = jax.nn.one_hot(targets.labels[match.object_index], self.num_classes)
        class_boxes_xyxy = (predictions.class_boxes_xyxy * target_classes[..., None]).sum(axis=1)
        class_agnostic_box_loss = self.box_loss(predictions.boxes_xyxy, target_boxes_xyxy)
        class_specific_box_loss = self.box_loss(class_boxes_xyxy, target_boxes_xyxy)
        box_loss = (class_agnostic_box_loss + class_specific_box_loss) / 2 * positive_weights

        class_loss = self.class_loss(predictions.class_logits, target_classes) * positive_weights
        return _reduce_loss_terms(object_loss, box_loss, class_loss)

    @nn.nowrap
    def object_loss(self, logits: Array, quality: Array) -> Array:
        """Computes the objectness loss of each point of one image. The default is the quality focal loss.

        Args:
          logits: [N] objectness logits.
          quality: [N] targets: the IoU between the predicted box and the matched object, and 0 for the background.

        Returns:
          [N] losses. Ignored points are multiplied by 0, so every value must be finite.
        """
        return losses.quality_focal_loss(logits, quality)

    @nn.nowrap
    def class_loss(self, logits: Array, wanted: Array) -> Array:
        """Computes the classification loss of each point of one image. The default is label-smoothed cross-entropy.

        Args:
          logits: [N, num_classes] class logits.
          wanted: [N, num_classes] one-hot targets: the class of the matched object.

        Returns:
          [N] losses. Points that are not positive are multiplied by 0, so every value must be finite.
        """
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(wanted, _LABEL_SMOOTHING))

    @nn.nowrap
    def box_loss(self, boxes_xyxy: Array, wanted_xyxy: Array) -> Array:
        """Computes the box regression loss of each point of one image. The default is 1 − GIoU.

        It is called once for the class-agnostic boxes and once for the boxes of the target class.

        Args:
          boxes_xyxy: [N, 4] predicted boxes in pixels.
          wanted_xyxy: [N, 4] target boxes: the box of the matched object.

        Returns:
          [N] losses. Points that are not positive are multiplied by 0, so every value must be finite.
        """
        return 1 - boxes.generalized_iou(boxes_xyxy, wanted_xyxy)

    def lesson(self, images: Images) -> tuple[DensePredictions, Array]:
        """Returns the teacher outputs for `images`: the predictions [B, N, ...] and their points [N, 2]."""
        return self(images, False)

    def taught_loss(
        self, images: Images, targets: Targets, lesson: tuple[DensePredictions, Array] | EnsembleTeacherOutputs
    ) -> Losses:
        predictions, points_xy = self(images, True)
        if isinstance(lesson, EnsembleTeacherOutputs):
            member_predictions = [resample_teacher_outputs(points_xy, *outputs) for outputs in lesson.member_outputs]
            teacher_predictions = average_teacher_outputs(member_predictions, lesson.weights)
        else:
            teacher_predictions = resample_teacher_outputs(points_xy, *lesson)
        supervised_terms = jax.vmap(partial(self.compute_image_loss, points_xy))(predictions, targets)
        distillation_terms = jax.vmap(distillation_loss)(predictions, teacher_predictions)
        return supervised_terms | distillation_terms

    def candidates(self, images: Images, fast: bool) -> ScoredBoxes:
        scales = (1.0,) if fast else self.settings.view_scales
        flips = (False,) if fast else (False, True)

        def predict_top_points(augmented_images: Images) -> DensePredictions:
            predictions, _ = self(augmented_images, False)
            return select_top_k_points(predictions)

        pass_predictions = []
        for scale in scales:
            tta_inputs = [self.make_tta_input(images, scale=scale, flip=flip) for flip in flips]
            tta_outputs = map_batches(
                predict_top_points,
                [tta_input.images for tta_input in tta_inputs],
                optimized=is_fast_path_enabled(self, "convolutions"),
            )
            for tta_input, predictions in zip(tta_inputs, tta_outputs, strict=True):
                boxes_xyxy = boxes.transform_boxes(predictions.boxes_xyxy, tta_input.to_original)
                class_boxes_xyxy = boxes.transform_boxes(predictions.class_boxes_xyxy, tta_input.to_original)
                pass_predictions.append(predictions._replace(boxes_xyxy=boxes_xyxy, class_boxes_xyxy=class_boxes_xyxy))

        merge_passes = partial(merge_tta_predictions, class_exponent=self.settings.class_exponent)
        merged_boxes_xyxy, scores = jax.vmap(merge_passes)(pass_predictions)
        return select_top_k_detections(merged_boxes_xyxy, scores, _MAX_CANDIDATES)

    def compute_heatmap(self, images: Images) -> Array:
        """Returns the objectness [B, H, W] of the pass without TTA, interpolated between the points."""
        batch_size, *size_hw = images.pixels.shape
        blurred_images = self.make_tta_input(images, scale=1.0, flip=False).images
        (predictions, points_xy), feature_maps = capture_feature_maps(
            self, lambda: self(blurred_images, False), size_hw[0]
        )
        objectness = jax.nn.sigmoid(predictions.objectness_logits).reshape(batch_size, *feature_maps[3].shape[1:3])
        return render_grid_scores(objectness, points_xy, size_hw)


def _encode_positions(points_xy: Array, to_scan: Array) -> Array:
    """Returns the position [B, N, 2] of each point within its scan, scaled to [-2, 2].

    The features are the distance from the vertical center line, which a flip does not change, and the y coordinate.
    """
    normalized_xy = jax.vmap(boxes.transform_points, in_axes=(None, 0))(points_xy, to_scan)
    x, y = jnp.moveaxis(normalized_xy, -1, 0)
    return jnp.stack([8 * jnp.abs(x - 0.5) - 2, 4 * y - 2], axis=-1)


def _decode_boxes(log_distances: Array, points_xy: Array, stride_px: float) -> Array:
    """Returns xyxy boxes from the `log_distances` [..., 4] between `points_xy` [..., 2] and the four box edges.

    The distances are to the left, top, right and bottom edge, in units of three strides.
    """
    distances_px = 3 * stride_px * jnp.exp(jnp.minimum(log_distances, _MAX_LOG_DISTANCE))
    return jnp.concatenate([points_xy - distances_px[..., :2], points_xy + distances_px[..., 2:]], axis=-1)


def distillation_loss(student: DensePredictions, teacher: DensePredictions) -> Losses:
    """Computes the distillation loss terms of one image.

    Objectness and classes use KL(teacher ‖ student), and boxes use 1 − GIoU. The box and class terms of a point are
    weighted by the square of the teacher's objectness.

    Args:
      student: Predictions [N, ...], without a batch axis.
      teacher: Predictions [N, ...] at the same points.

    Returns:
      The scalar terms "teacher_object", "teacher_box" and "teacher_class".
    """
    teacher_objectness = jax.nn.sigmoid(teacher.objectness_logits)
    object_loss = losses.bernoulli_kl_divergence(student.objectness_logits, teacher.objectness_logits)
    class_agnostic_box_loss = 1 - boxes.generalized_iou(student.boxes_xyxy, teacher.boxes_xyxy)
    teacher_probabilities = jax.nn.softmax(teacher.class_logits)
    class_loss = optax.kl_divergence(jax.nn.log_softmax(student.class_logits), teacher_probabilities)
    per_class_box_loss = 1 - boxes.generalized_iou(student.class_boxes_xyxy, teacher.class_boxes_xyxy)
    class_specific_box_loss = (teacher_probabilities * per_class_box_loss).sum(axis=-1)
    loss_terms = _reduce_loss_terms(
        object_loss=object_loss,
        box_loss=teacher_objectness**2 * (class_agnostic_box_loss + class_specific_box_loss) / 2,
        class_loss=teacher_objectness**2 * class_loss,
    )
    return {f"teacher_{name}": _DISTILLATION_WEIGHT * term for name, term in loss_terms.items()}


def _reduce_loss_terms(object_loss: Array, box_loss: Array, class_loss: Array) -> Losses:
    """Sums the per-point losses [N] and applies the weight of each term."""
    return {"object": object_loss.sum() / 3, "box": box_loss.sum() / 2, "class": class_loss.sum() / 6}
