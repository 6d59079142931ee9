"""Compares the RetinaNet of `hem` with torchvision's, on the same weights and real scans. Requires the torch extra.

Both get the ImageNet ResNet-50, and a seeded pyramid and heads. The networks run in float32 at full size on two val
scans: the one with the most objects, and a clean one. Anchor matching is compared on every val scan with objects. The
exit code is 1 if a difference exceeds its tolerance.

torchvision is adapted only where we follow keras-retinanet: the anchor grid, the box coder and the box loss.
"""

import argparse
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchvision
from scipy.optimize import linear_sum_assignment
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from thz_jax.cli.arguments import run_command
from thz_jax.cli.runtime import set_up_process
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import compute_native_size, open_dataset
from thz_jax.data.scans import ScanSet
from thz_jax.detectors.interface import Losses, Variables, compute_training_losses, detect_objects, init_variables
from thz_jax.detectors.retinanet import RetinaNet, RetinaNetSettings, assign_anchors
from thz_jax.nets.pretrained import load_pretrained_weights, port_weights
from thz_jax.report.page import Table
from thz_jax.structures.batch import Batch, Images, ScoredBoxes, stack_examples

TOLERANCES = {
    "pyramid, relative": 1e-4,
    "class logits, relative": 1e-4,
    "box offsets, relative": 1e-4,
    "anchors, px": 1e-3,
    "class loss, relative": 1e-4,
    "box loss, relative": 1e-4,
    # Rounding flips ReLUs whose input is almost 0. torchvision's float32 and float64 gradients differ by 5e-3.
    "class loss gradient, relative": 1e-2,
    "detections without a counterpart": 0,
    "detected boxes, px": 1e-2,
    "detected scores": 1e-4,
    "mismatched anchors": 0,
}
"""A relative difference is the largest absolute difference in a tensor, divided by the tensor's largest magnitude."""
OVERRIDES = {
    # torchvision's α is hard-coded.
    "model.alpha_object": 0.25,
    "model.alpha_background": 0.75,
    # `calibrate_output_layers` shifts the scores to this threshold. At 0.01, negative anchors would add almost no loss.
    "model.min_score": 0.3,
}
LEVELS = range(2, 8)
CANDIDATE_COUNT = 800
"""Below 1000, because we keep the top 1000 candidates of an image, and torchvision those of each level."""
OFFSET_STD = 0.2
SMOOTH_L1_BETA = 1 / 9
TIE_TOLERANCE = 1e-5
"""IoUs that differ by less are equal up to float32 rounding."""


class Outputs(NamedTuple):
    """The results of one implementation on one scan, as NumPy arrays without a batch axis.

    Attributes:
      pyramid: [h, w, 256] for each level.
      class_logits: [A, num_classes].
      box_offsets: [A, 4].
      anchors_xyxy: [A, 4] in pixels.
      losses: The scalar terms "class" and "box".
      gradient: The gradient of the class loss, with the structure of our `params`.
      detections: [K] detections after NMS, in pixels and without padding.
    """

    pyramid: list[np.ndarray]
    class_logits: np.ndarray
    box_offsets: np.ndarray
    anchors_xyxy: np.ndarray
    losses: dict[str, float]
    gradient: Mapping[str, Any]
    detections: ScoredBoxes


class KerasAnchorGenerator(AnchorGenerator):
    """Anchors with fractional corners, centered on the cells of a grid of stride 2^level.

    torchvision rounds the corners, centers the anchors on the cells' corners, and takes the stride to be the image size
    floor-divided by the feature map size.
    """

    def generate_anchors(self, scales: Sequence[float], *args: Any) -> torch.Tensor:
        magnification = 2**16  # reduces the base class's rounding to below that of float32
        return super().generate_anchors([scale * magnification for scale in scales], *args) / magnification

    def grid_anchors(self, grid_sizes: Sequence[Any], strides: Sequence[Any]) -> list[torch.Tensor]:
        level_anchors = super().grid_anchors(grid_sizes, [(2**level, 2**level) for level in LEVELS])
        return [anchors_xyxy + 2**level / 2 for level, anchors_xyxy in zip(LEVELS, level_anchors, strict=True)]


class KerasBoxCoder:
    """Corner offsets in units of `OFFSET_STD` times the anchor's size, with the interface of torchvision's coder."""

    def encode_single(self, boxes_xyxy: torch.Tensor, anchors_xyxy: torch.Tensor) -> torch.Tensor:
        return (boxes_xyxy - anchors_xyxy) / self._compute_units(anchors_xyxy)

    def decode_single(self, offsets: torch.Tensor, anchors_xyxy: torch.Tensor) -> torch.Tensor:
        return anchors_xyxy + offsets * self._compute_units(anchors_xyxy)

    def _compute_units(self, anchors_xyxy: torch.Tensor) -> torch.Tensor:
        return OFFSET_STD * (anchors_xyxy[:, 2:] - anchors_xyxy[:, :2]).repeat(1, 2)


def build_reference(settings: RetinaNetSettings, num_classes: int, image_hw: tuple[int, int]) -> detection.RetinaNet:
    """Returns torchvision's RetinaNet with the backbone weights of `settings.pretrained`, and seeded other weights."""
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name="resnet50",
        weights=None,
        trainable_layers=5,
        returned_layers=[1, 2, 3, 4],
        extra_blocks=LastLevelP6P7(2048, 256),
    )
    pretrained_weights = load_pretrained_weights(settings.pretrained)
    backbone.body.load_state_dict({name: torch.tensor(pretrained_weights[name]) for name in backbone.body.state_dict()})
    anchor_sizes = [tuple(4 * 2**level * 2 ** (octave / 3) for octave in range(3)) for level in LEVELS]
    reference = detection.RetinaNet(
        backbone,
        num_classes,
        min_size=min(image_hw),
        max_size=max(image_hw),
        size_divisible=1,
        image_mean=[0.449] * 3,
        image_std=[0.226] * 3,
        anchor_generator=KerasAnchorGenerator(anchor_sizes, [(0.5, 1.0, 2.0)] * len(LEVELS)),
        score_thresh=settings.min_score,
        detections_per_img=100,
    )
    reference.box_coder = KerasBoxCoder()
    # The default biases are 0, which would hide one that is applied incorrectly.
    for layer in [*backbone.fpn.modules(), *reference.head.modules()]:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
            torch.nn.init.normal_(layer.bias, std=0.1)
    return reference


def run_reference_network(
    reference: detection.RetinaNet, pixels: np.ndarray, input_gamma: float
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor], torch.Tensor]:
    """Returns the pyramid, the outputs of the heads and the anchors [A, 4], for `pixels` [H, W] in [0, 255]."""
    image = (torch.tensor(pixels) / 255) ** input_gamma
    image_list, _ = reference.transform([image.expand(3, -1, -1)])
    pyramid = list(reference.backbone(image_list.tensors).values())
    return pyramid, reference.head(pyramid), reference.anchor_generator(image_list, pyramid)[0]


@torch.no_grad()
def calibrate_output_layers(reference: detection.RetinaNet, scans: Sequence[np.ndarray], input_gamma: float) -> None:
    """Rescales the random output layers, so that each of `scans` [H, W] has up to `CANDIDATE_COUNT` candidates.

    Every output channel is standardized over the positions, so that all classes and anchor shapes can be detected.
    """
    head_outputs = [run_reference_network(reference, pixels, input_gamma)[1] for pixels in scans]

    def standardize_layer(layer: torch.nn.Conv2d, output_name: str, std: float) -> torch.Tensor:
        values = torch.cat([outputs[output_name] for outputs in head_outputs]).view(len(scans), -1, len(layer.bias))
        mean = values.mean(dim=(0, 1))
        gain = std / values.std(dim=(0, 1))
        layer.weight *= gain[:, None, None, None]
        layer.bias.sub_(mean).mul_(gain)
        return (values - mean) * gain

    # With larger offsets, the corners of some boxes would cross.
    standardize_layer(reference.head.regression_head.bbox_reg, "bbox_regression", std=0.3)
    class_layer = reference.head.classification_head.cls_logits
    logits = standardize_layer(class_layer, "cls_logits", std=1.0).flatten(start_dim=1)
    # Halfway between two logits, so that no score equals the threshold.
    cutoff_logit = logits.topk(CANDIDATE_COUNT + 1).values[:, -2:].mean(dim=1).max()
    class_layer.bias += math.log(reference.score_thresh / (1 - reference.score_thresh)) - cutoff_logit


def rename_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """Returns torchvision's `tensors` under the module paths of our RetinaNet, for `port_weights`."""
    replacements: dict[str, Any] = {
        r"backbone\.body": "backbone",
        r"backbone\.fpn\.inner_blocks\.(\d)\.0": lambda match: f"pyramid.lateral{LEVELS[int(match[1])]}",
        r"backbone\.fpn\.layer_blocks\.(\d)\.0": lambda match: f"pyramid.p{LEVELS[int(match[1])]}",
        r"backbone\.fpn\.extra_blocks": "pyramid",
        r"head\.classification_head": "class_head",
        r"head\.regression_head": "box_head",
        r"conv\.(\d)\.0": r"conv\1",
        r"cls_logits|bbox_reg": "out",
    }
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor.detach().numpy()
    return renamed


def make_reference_target(example: Batch) -> dict[str, torch.Tensor]:
    """Returns the objects of `example`, which has no batch axis, in torchvision's format."""
    targets = example.targets
    return {
        "boxes": torch.tensor(targets.boxes_xyxy[targets.valid]),
        "labels": torch.tensor(targets.labels[targets.valid], dtype=torch.int64),
    }


def compute_reference_outputs(
    reference: detection.RetinaNet, example: Batch, input_gamma: float, params: Mapping[str, Any]
) -> Outputs:
    """Runs torchvision on `example`, which has no batch axis. `params` gives the structure of the gradient."""
    pyramid, head_outputs, anchors_xyxy = run_reference_network(reference, example.images.pixels, input_gamma)
    target = make_reference_target(example)
    class_loss = reference.compute_loss([target], head_outputs, [anchors_xyxy])["classification"]
    parameters = dict(reference.named_parameters())
    gradient = rename_tensors(torch.autograd.grad(class_loss, parameters, materialize_grads=True))
    # Our stem is the sum of three kernels with equal inputs, so its gradient is that of any one of them.
    gradient["backbone.conv1.weight"] = gradient["backbone.conv1.weight"][:, :1]

    head_outputs = {name: output.detach() for name, output in head_outputs.items()}
    box_offsets = head_outputs["bbox_regression"][0]
    level_sizes = [9 * features.shape[2] * features.shape[3] for features in pyramid]
    (detections,) = reference.postprocess_detections(
        {name: output.split(level_sizes, dim=1) for name, output in head_outputs.items()},
        [anchors_xyxy.split(level_sizes)],
        [example.images.pixels.shape],
    )
    return Outputs(
        pyramid=[features[0].detach().permute(1, 2, 0).numpy() for features in pyramid],
        class_logits=head_outputs["cls_logits"][0].numpy(),
        box_offsets=box_offsets.numpy(),
        anchors_xyxy=anchors_xyxy.numpy(),
        losses={
            "class": class_loss.item(),
            "box": compute_reference_box_loss(reference, box_offsets, anchors_xyxy, target["boxes"]),
        },
        gradient=port_weights({"params": params}, gradient)["params"],
        detections=ScoredBoxes(*(detections[field].numpy() for field in ("boxes", "scores", "labels"))),
    )


def compute_reference_box_loss(
    reference: detection.RetinaNet, box_offsets: torch.Tensor, anchors_xyxy: torch.Tensor, boxes_xyxy: torch.Tensor
) -> float:
    """Returns the smooth L1 loss of keras-retinanet on the anchors that torchvision matches to `boxes_xyxy` [N, 4]."""
    if not len(boxes_xyxy):
        return 0.0
    object_index = reference.proposal_matcher(torchvision.ops.box_iou(boxes_xyxy, anchors_xyxy))
    positive = object_index >= 0
    target_offsets = reference.box_coder.encode_single(boxes_xyxy[object_index[positive]], anchors_xyxy[positive])
    loss = torch.nn.functional.smooth_l1_loss(box_offsets[positive], target_offsets, beta=SMOOTH_L1_BETA)
    return 4 * loss.item()  # from the mean over coordinates to the mean over anchors


@partial(jax.jit, static_argnums=0)
def run_inference(detector: RetinaNet, variables: Variables, images: Images) -> tuple[Any, ScoredBoxes]:
    """Returns the dense outputs of our network, and the detections of the function that prediction uses."""

    def compute_dense_outputs(module: RetinaNet) -> Any:
        pyramid, level_logits, anchors_xyxy = module(images, False)
        return pyramid, level_logits, [module.box_head(features) for features in pyramid], anchors_xyxy

    detections, _ = detect_objects(detector, variables, images, fast=False)
    return detector.apply(variables, method=compute_dense_outputs), detections


@partial(jax.jit, static_argnums=0)
def compute_class_loss_gradient(detector: RetinaNet, variables: Variables, batch: Batch) -> tuple[Any, Losses]:
    """Returns the gradient of the class loss, and all loss terms, of the function that training uses."""

    def compute_class_loss(params: Mapping[str, Any]) -> tuple[jax.Array, Losses]:
        losses, _ = compute_training_losses(detector, {**variables, "params": params}, batch, jax.random.key(0))
        return losses["class"].sum(), losses

    return jax.grad(compute_class_loss, has_aux=True)(variables["params"])


def compute_our_outputs(detector: RetinaNet, variables: Variables, example: Batch) -> Outputs:
    """Runs our RetinaNet, with its fast paths, on `example`, which has no batch axis."""
    batch = stack_examples([example])
    with jax.default_matmul_precision("highest"):
        dense_outputs, detections = jax.device_get(run_inference(detector, variables, batch.images))
        gradient, losses = jax.device_get(compute_class_loss_gradient(detector, variables, batch))
    pyramid, level_logits, level_offsets, anchors_xyxy = dense_outputs
    normalized_xyxy, scores, labels = (field[detections.scores != 0] for field in detections)
    height, width = example.images.pixels.shape
    return Outputs(
        pyramid=[features[0] for features in pyramid],
        class_logits=np.concatenate([logits.reshape(-1, detector.num_classes) for logits in level_logits]),
        box_offsets=np.concatenate([offsets.reshape(-1, 4) for offsets in level_offsets]),
        anchors_xyxy=anchors_xyxy,
        losses={name: loss.item() for name, loss in losses.items()},
        gradient=gradient,
        detections=ScoredBoxes(normalized_xyxy * [width, height, width, height], scores, labels),
    )


def compute_relative_difference(actual: Any, expected: Any) -> float:
    """Returns the largest relative difference between the leaves of two pytrees. NaN propagates."""

    def compare_leaves(actual_leaf: np.ndarray, expected_leaf: np.ndarray) -> float:
        return np.abs(actual_leaf - expected_leaf).max() / max(np.abs(expected_leaf).max(), 1e-30)

    return float(np.max(jax.tree.leaves(jax.tree.map(compare_leaves, actual, expected))))


def compare_outputs(actual: Outputs, expected: Outputs) -> dict[str, float]:
    """Returns the largest differences on one scan, by their names in `TOLERANCES`."""
    # Detections with almost equal scores can be in either order, so they are paired by their boxes.
    actual_detections, expected_detections = actual.detections, expected.detections
    distances_px = np.abs(actual_detections.boxes_xyxy[:, None] - expected_detections.boxes_xyxy).max(axis=-1)
    has_other_label = actual_detections.labels[:, None] != expected_detections.labels
    rows, columns = linear_sum_assignment(distances_px + has_other_label)
    pair_count = np.count_nonzero(~has_other_label[rows, columns])
    return {
        "pyramid, relative": compute_relative_difference(actual.pyramid, expected.pyramid),
        "class logits, relative": compute_relative_difference(actual.class_logits, expected.class_logits),
        "box offsets, relative": compute_relative_difference(actual.box_offsets, expected.box_offsets),
        "anchors, px": np.abs(actual.anchors_xyxy - expected.anchors_xyxy).max(),
        "class loss, relative": compute_relative_difference(actual.losses["class"], expected.losses["class"]),
        "box loss, relative": compute_relative_difference(actual.losses["box"], expected.losses["box"]),
        "class loss gradient, relative": compute_relative_difference(actual.gradient, expected.gradient),
        "detections without a counterpart": len(actual_detections.scores)
        + len(expected_detections.scores)
        - 2 * pair_count,
        "detected boxes, px": distances_px[rows, columns].max(initial=0),
        "detected scores": np.abs(actual_detections.scores[rows] - expected_detections.scores[columns]).max(initial=0),
    }


def count_mismatched_anchors(
    reference: detection.RetinaNet, settings: RetinaNetSettings, anchors_xyxy: np.ndarray, scans: ScanSet
) -> int:
    """Returns how many anchors the two matchers assign differently, over all `scans` with objects.

    One difference is intended, and is printed instead of counted. If several anchors tie for the best IoU with an
    object below `positive_iou`, torchvision makes all of them positive, and we make one positive.
    """
    matcher = reference.proposal_matcher
    assign_our_anchors = jax.jit(partial(assign_anchors, settings, jnp.asarray(anchors_xyxy), scans.canvas_hw))
    mismatch_count = object_count = tied_object_count = 0
    for example in (scans[index] for index in range(len(scans)) if index not in scans.clean_indices):
        match = jax.device_get(assign_our_anchors(example.targets))
        unmatched_code = np.where(match.negative, matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS)
        actual = np.where(match.positive, match.object_index, unmatched_code)
        ious = torchvision.ops.box_iou(make_reference_target(example)["boxes"], torch.tensor(anchors_xyxy))
        is_mismatched = actual != matcher(ious).numpy()
        for object_index, object_ious in enumerate(ious.numpy()):
            is_best = object_ious > object_ious.max() - TIE_TOLERANCE
            if object_ious.max() < settings.positive_iou and is_best.sum() > 1:
                tied_object_count += 1
                is_mismatched &= ~is_best
                mismatch_count += abs(int(np.count_nonzero(actual[is_best] == object_index)) - 1)
        mismatch_count += int(np.count_nonzero(is_mismatched))
        object_count += len(ious)
    print(f"matching: {len(anchors_xyxy)} anchors, {object_count} objects, {tied_object_count} with tied best anchors")
    return mismatch_count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default="", metavar="VOC_DIR", help="default: the public dataset")
    args = parser.parse_args()
    set_up_process()
    run_settings = resolve_settings(load_config("hem"), {"data.source": args.source, **OVERRIDES})
    settings = cast(RetinaNetSettings, run_settings.model)
    dataset = open_dataset(run_settings.data)
    records = dataset.get_split("val")
    scans = ScanSet(records, dataset.reader.read_pixels, compute_native_size(records))
    object_counts = [len(record.labels) for record in records]
    examples = [scans[int(np.argmax(object_counts))], scans[int(np.argmin(object_counts))]]

    reference = build_reference(settings, len(dataset.classes), scans.canvas_hw)
    calibrate_output_layers(reference, [example.images.pixels for example in examples], settings.input_gamma)
    detector = RetinaNet(settings, len(dataset.classes))
    variable_shapes = jax.eval_shape(partial(init_variables, detector), jax.random.key(0))
    variables = port_weights(variable_shapes, rename_tensors(reference.state_dict()))

    scan_differences = []
    for example in examples:
        expected = compute_reference_outputs(reference, example, settings.input_gamma, variables["params"])
        if not len(expected.detections.scores):
            raise RuntimeError("torchvision detects nothing on a scan, so the detections cannot be compared")
        print(
            f"scan with {example.targets.valid.sum()} objects: class loss {expected.losses['class']:.4g}, "
            f"{len(expected.detections.scores)} detections of {len(set(expected.detections.labels))} classes"
        )
        scan_differences.append(compare_outputs(compute_our_outputs(detector, variables, example), expected))
    differences = {name: float(np.max([scan[name] for scan in scan_differences])) for name in scan_differences[0]}
    differences["mismatched anchors"] = count_mismatched_anchors(reference, settings, expected.anchors_xyxy, scans)

    failures = [name for name, tolerance in TOLERANCES.items() if not differences[name] <= tolerance]
    rows = [
        [name, f"{differences[name]:.2g}", f"{tolerance:g}", "FAILED" if name in failures else "ok"]
        for name, tolerance in TOLERANCES.items()
    ]
    header = [f"against torchvision {torchvision.__version__}", "largest difference", "tolerance", "result"]
    print(Table("", header, rows).to_text())
    return 1 if failures else 0


if __name__ == "__main__":
    run_command(main)
