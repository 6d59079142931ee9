"""The plug-in interface for detectors, and the functions through which training, evaluation and export call one.

In shapes, B is the batch size and M the padded number of objects per image.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core import DenyList
from jax import Array
from jax.typing import DTypeLike
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, SerializeAsAny, model_validator

from thz_jax.detectors.feature_maps import capture_feature_maps
from thz_jax.detectors.variables import get_state_collections, make_rng_streams, normalize_variables
from thz_jax.devices.precision import Precision, resolve_precision, use_matmul_precision
from thz_jax.nets.architectures import Architecture
from thz_jax.nets.backbone import Stages
from thz_jax.nets.layers import DEFAULT_FAST_PATHS, FastPath, NormKind
from thz_jax.ops import boxes
from thz_jax.ops.conv import cast_kernel_to_bfloat16
from thz_jax.ops.heatmaps import render_box_scores
from thz_jax.ops.intensity import apply_gamma
from thz_jax.ops.nms import nms, top_k
from thz_jax.structures.batch import Batch, Images, ScoredBoxes, Targets
from thz_jax.structures.plugins import Plugin
from thz_jax.structures.schema import Fraction

Variables = Mapping[str, Any]
"""Flax variables by collection: `params`, `frozen`, and state such as `batch_stats`."""
Losses = dict[str, Array]
"""Loss terms by name. Training minimizes their sum."""

_IMAGENET_GRAYSCALE_MEAN = 0.449
_IMAGENET_GRAYSCALE_STD = 0.226


class DetectorSettings(Plugin):
    """Base class of detector configs. Defining a subclass with a new `kind` registers it.

    A subclass must implement `build`. The other methods are optional hooks.

    Attributes:
      pretrained: Hugging Face repository ID or safetensors file of the backbone weights, or "" to train from scratch.
      input_gamma: Gamma correction of the input. Below 1 it brightens dark regions, which contain many of the objects.
      norm: Normalization in the backbone: "batch", or "frozen" for batch norm with fixed statistics, scale and bias.
      frozen_stages: Number of leading backbone stages that are not trained.
      nms_iou: IoU threshold of the per-class NMS.
      min_score: Detections with a lower score are discarded.
      max_detections: Maximum number of detections per image.
    """

    family = "detector"
    pretrained: str = ""
    input_gamma: Annotated[float, Field(gt=0, le=1)] = 1.0
    norm: NormKind = "batch"
    frozen_stages: NonNegativeInt = 0
    nms_iou: Fraction = 0.5
    min_score: Fraction = 0.05
    max_detections: PositiveInt = 100

    @model_validator(mode="after")
    def _check_frozen_layers_are_pretrained(self) -> Self:
        if not self.pretrained and (self.norm == "frozen" or self.frozen_stages):
            raise ValueError(
                f"pretrained is empty, but norm={self.norm} and frozen_stages={self.frozen_stages}, and frozen layers "
                "do not learn. Set norm=batch and frozen_stages=0 to train from scratch."
            )
        return self

    @property
    def has_fast_mode(self) -> bool:
        """Whether `fast=True` changes the detections, which it does if the detector uses test-time augmentation."""
        return False

    @property
    def pretrained_modules(self) -> tuple[str, ...]:
        """The names of the submodules that receive the pretrained weights."""
        return ("backbone",)

    @property
    def backbone_stages(self) -> Stages | None:
        """The hyperparameters for the field `backbone`, or None if the detector has no such field."""
        return None

    def get_architecture_overrides(self, architecture: Architecture) -> dict[str, Any]:
        """Returns the field values, by dotted path, that make the backbone match a pretrained `architecture`."""
        return {}

    def fitted_to(self, sizes_wh: np.ndarray) -> Self:
        """Fills in the fields that depend on the training data, such as anchor shapes.

        Args:
          sizes_wh: [N, 2] widths and heights of the training objects, in pixels.

        Returns:
          The completed settings. By default, `self`.
        """
        return self

    def class_columns(self, num_classes: int) -> dict[str, np.ndarray]:
        """Maps the channels of the output layers to classes, for fine-tuning on a different set of classes.

        Fine-tuning keeps the weights of the class-agnostic channels and of the classes that both sets contain. Any
        other layer whose shape depends on `num_classes` is reinitialized.

        Args:
          num_classes: Number of classes of the detector.

        Returns:
          For each output layer, keyed by its module path (such as "class_head/out"): the class index of each output
          channel, or -1 for a class-agnostic channel.
        """
        return {}

    def can_learn_from(self, teacher: "DetectorSettings") -> bool:
        """Returns True if this detector can be distilled from `teacher`.

        Args:
          teacher: Settings of the teacher. The output of its `Detector.lesson` must be a valid argument for the
            `Detector.taught_loss` of this detector.
        """
        return False

    def build(self, num_classes: int, dtype: DTypeLike = jnp.float32) -> "Detector":
        """Creates the Flax module.

        Args:
          num_classes: Number of object classes, excluding the background.
          dtype: Dtype of the activations. Parameters and losses are always float32.

        Returns:
          The unbound detector.
        """
        raise NotImplementedError

    def build_with_precision(self, precision: Precision, num_classes: int) -> "Detector":
        """Creates the Flax module with the implementation of `precision` that suits the default device.

        For bfloat16, an accelerator uses bfloat16 activations. A CPU keeps float32 activations and rounds only the
        matmul operands.

        Args:
          precision: "float32", "bfloat16", or "auto" for the faster one.
          num_classes: Number of object classes, excluding the background.

        Returns:
          The unbound detector.
        """
        if resolve_precision(precision) == "float32":
            return self.build(num_classes, jnp.float32)
        if jax.default_backend() != "cpu":
            return self.build(num_classes, jnp.bfloat16)
        detector = self.build(num_classes, jnp.float32)
        return detector.clone(fast_paths=(*detector.fast_paths, "bfloat16_matmul"))


ModelSettings = Annotated[SerializeAsAny[DetectorSettings], BeforeValidator(DetectorSettings.resolve_kind)]
"""The type of a field that holds the settings of any registered detector."""


class Detector(nn.Module):
    """Base class of detectors. A subclass must implement `loss` and `candidates`, with fixed output shapes.

    A submodule named `backbone` receives the pretrained weights, and `train.backbone_rate` scales its learning rate.

    The evaluation loop memoizes `__call__` by its arguments. `loss` and `candidates` share one forward pass if they
    call it in the same way, so the bundled detectors always pass `train` by position.

    Attributes:
      settings: The `DetectorSettings` that built this module.
      num_classes: Number of object classes, excluding the background.
      dtype: Dtype of the activations.
      fast_paths: The enabled optimizations. `clone(fast_paths=())` selects the reference implementations, for
        comparison or for export to a runtime that has its own optimizations.
    """

    settings: Any
    num_classes: int
    dtype: DTypeLike = jnp.float32
    fast_paths: tuple[FastPath, ...] = DEFAULT_FAST_PATHS

    def loss(self, images: Images, targets: Targets, train: bool) -> Losses:
        """Computes the loss terms of each image.

        Args:
          images: Pixels [B, H, W] in [0, 255], and `to_scan` transforms [B, 2, 3].
          targets: Boxes [B, M, 4] in the pixels of `images`, and labels [B, M].
          train: Whether to run in training mode, in which RNG streams are available and state is mutable. If False,
            the loss of an image must not depend on the other images of the batch.

        Returns:
          The loss terms by name, each [B].
        """
        raise NotImplementedError

    def lesson(self, images: Images) -> Any:
        """Computes the teacher outputs for knowledge distillation, in inference mode.

        Args:
          images: The training images of the student, [B, H, W].

        Returns:
          Any pytree. It is passed to the `taught_loss` of the student.
        """
        raise NotImplementedError

    def taught_loss(self, images: Images, targets: Targets, lesson: Any) -> Losses:
        """Computes the student loss for knowledge distillation, in training mode. It is called in place of `loss`.

        Args:
          images: As in `loss`.
          targets: As in `loss`.
          lesson: The teacher outputs: the result of the teacher's `lesson` on `images`.

        Returns:
          The supervised and the distillation loss terms by name, each [B].
        """
        raise NotImplementedError

    def candidates(self, images: Images, fast: bool) -> ScoredBoxes:
        """Predicts the K highest-scoring boxes of each image, before NMS.

        Args:
          images: Pixels [B, H, W] in [0, 255], and `to_scan` transforms [B, 2, 3].
          fast: If True, test-time augmentation is disabled.

        Returns:
          Boxes [B, K, 4] in the pixels of `images`, scores [B, K] and labels [B, K]. A score of 0 marks padding, which
          may replace candidates below `settings.min_score`. Every other box must be valid.
        """
        raise NotImplementedError

    def extract_features(self, images: Images) -> dict[int, Array]:
        """Computes the feature maps. By default they are the output of `backbone` in `candidates` without TTA.

        Args:
          images: As in `candidates`.

        Returns:
          The feature maps [B, h, w, C] by level. Each covers the whole image.
        """
        return capture_feature_maps(self, lambda: self.candidates(images, True), images.pixels.shape[1])[1]

    def compute_heatmap(self, images: Images) -> Array:
        """Computes an object score per pixel. By default it is that of the best candidate box that contains the pixel.

        Args:
          images: As in `candidates`.

        Returns:
          [B, H, W] in [0, 1], in the pixels of `images`.
        """
        candidates = self.candidates(images, True)
        return render_box_scores(candidates.boxes_xyxy, candidates.scores, images.pixels.shape[1:])

    @nn.nowrap
    def normalize_pixels(self, pixels: Array) -> Array:
        """Applies `settings.input_gamma`, and standardizes with the grayscale statistics of ImageNet.

        Args:
          pixels: [B, H, W] in [0, 255].

        Returns:
          [B, H, W, 1] in `self.dtype`.
        """
        x = pixels.astype(jnp.float32)[..., None] / 255
        if self.settings.input_gamma != 1:
            x = apply_gamma(x, self.settings.input_gamma)
        return ((x - _IMAGENET_GRAYSCALE_MEAN) / _IMAGENET_GRAYSCALE_STD).astype(self.dtype)


def make_dummy_batch(size_hw: Sequence[int]) -> Batch:
    """Returns a batch of one black image of size `size_hw` with one empty box, for initialization and tracing."""
    images = Images(pixels=jnp.zeros((1, *size_hw), jnp.uint8), to_scan=jnp.eye(2, 3)[None])
    targets = Targets(boxes_xyxy=jnp.zeros((1, 1, 4)), labels=jnp.zeros((1, 1), jnp.int32))
    return Batch(images=images, targets=targets)


def init_variables(detector: Detector, key: Array) -> Variables:
    """Returns the variables of `detector`, randomly initialized from the PRNG `key`."""
    batch = make_dummy_batch((64, 64))
    train = False  # passed by position, because a plug-in may give the parameter another name
    rngs = make_rng_streams(key, "params")
    mutable = DenyList(("intermediates", "perturbations"))  # these hold activations of the dummy batch
    return normalize_variables(detector.init(rngs, batch.images, batch.targets, train, method="loss", mutable=mutable))


def prepare_inference_variables(detector: Detector, variables: Variables) -> Variables:
    """Returns `variables` with the kernels cast to bfloat16 that `detector` would otherwise cast in every call."""
    if "bfloat16_matmul" in detector.fast_paths:
        return jax.tree.map(cast_kernel_to_bfloat16, variables)
    return variables


def compute_training_losses(
    detector: Detector, variables: Variables, batch: Batch, key: Array, teacher_outputs: Any = None
) -> tuple[Losses, Variables]:
    """Computes the loss terms of each image in training mode.

    Args:
      detector: The unbound module.
      variables: Its variables.
      batch: Images [B, H, W] and their targets.
      key: PRNG key of the "sampling" stream, from which the other streams are derived.
      teacher_outputs: The result of a teacher's `Detector.lesson` on the images, or None to train without distillation.

    Returns:
      The loss terms, each [B], and the updated state collections, such as `batch_stats`.
    """
    mutable = list(get_state_collections(variables))
    apply_in_training_mode = partial(detector.apply, variables, mutable=mutable, rngs=make_rng_streams(key, "sampling"))
    if teacher_outputs is None:
        train = True
        losses, updates = apply_in_training_mode(batch.images, batch.targets, train, method="loss")
    else:
        losses, updates = apply_in_training_mode(batch.images, batch.targets, teacher_outputs, method="taught_loss")
    return losses, normalize_variables(updates)


def compute_eval_losses(detector: Detector, variables: Variables, batch: Batch) -> Losses:
    """Computes the loss terms of each image in inference mode.

    Args:
      detector: The unbound module.
      variables: Its variables.
      batch: Images [B, H, W] and their targets.

    Returns:
      The loss terms, each [B].
    """
    train = False
    with use_matmul_precision(detector.dtype):
        return cast(Losses, detector.apply(variables, batch.images, batch.targets, train, method="loss"))


def detect_objects(
    detector: Detector, variables: Variables, images: Images, fast: bool
) -> tuple[ScoredBoxes, ScoredBoxes]:
    """Runs the detector, maps its boxes to the scan, and applies the score threshold and per-class NMS.

    Args:
      detector: The unbound module.
      variables: Its variables.
      images: Pixels [B, H, W] and `to_scan` transforms [B, 2, 3].
      fast: If True, test-time augmentation is disabled.

    Returns:
      The detections after NMS, [B, max_detections], and the candidates before it, [B, K]. Boxes are normalized to
      [0, 1] by the width and height of the scan. A score of 0 marks padding.
    """
    settings: DetectorSettings = detector.settings

    def postprocess_image(candidates: ScoredBoxes, to_scan: Array) -> tuple[ScoredBoxes, ScoredBoxes]:
        boxes_xyxy = jnp.clip(boxes.transform_boxes(candidates.boxes_xyxy, to_scan), 0, 1)
        # Both comparisons are False for NaN, so a NaN score propagates and cannot be mistaken for a clean scan.
        is_discarded = (candidates.scores < settings.min_score) | (boxes.compute_area(boxes_xyxy) <= 0)
        scores = jnp.where(is_discarded, 0.0, candidates.scores)
        labels = candidates.labels
        kept_indices, kept_scores = nms(
            boxes_xyxy, scores, groups=labels, iou_threshold=settings.nms_iou, max_outputs=settings.max_detections
        )
        after_nms = ScoredBoxes(boxes_xyxy=boxes_xyxy[kept_indices], scores=kept_scores, labels=labels[kept_indices])
        before_nms = ScoredBoxes(boxes_xyxy=boxes_xyxy, scores=scores, labels=labels)
        return after_nms, before_nms

    with use_matmul_precision(detector.dtype):
        candidates = cast(ScoredBoxes, detector.apply(variables, images, fast, method="candidates"))
    return jax.vmap(postprocess_image)(candidates, images.to_scan)


def select_top_k_detections(boxes_xyxy: Array, scores: Array, k: int) -> ScoredBoxes:
    """Selects the `k` highest-scoring (box, class) pairs of each image.

    Args:
      boxes_xyxy: [B, N, 4] class-agnostic boxes, or [B, N, num_classes, 4] class-specific boxes.
      scores: [B, N, num_classes].
      k: Number of pairs. It is capped at N * num_classes.

    Returns:
      Boxes [B, k, 4], scores [B, k] in descending order, and labels [B, k].
    """
    batch_size, num_boxes, num_classes = scores.shape
    top_scores, pair_indices = top_k(scores.reshape(batch_size, -1), min(k, num_boxes * num_classes))
    box_indices = pair_indices // num_classes if boxes_xyxy.ndim == 3 else pair_indices
    top_boxes_xyxy = jnp.take_along_axis(boxes_xyxy.reshape(batch_size, -1, 4), box_indices[..., None], axis=1)
    return ScoredBoxes(boxes_xyxy=top_boxes_xyxy, scores=top_scores, labels=pair_indices % num_classes)
