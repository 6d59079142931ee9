"""Compares each detector's outputs on the default device, in float32 and bfloat16, with its float32 outputs on the CPU.

The networks are miniatures with random weights, so that each compiles in seconds. The exit code is 1 if a difference
exceeds its tolerance. Without an accelerator only bfloat16 is checked, since float32 would be compared with itself.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tfds_thz.synthetic import SIZE_HW, draw_scan
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.letterbox import pad_to_canvas
from thz_jax.detectors.interface import Detector, Variables, init_variables
from thz_jax.report.page import Table
from thz_jax.structures.batch import Batch, Targets, stack_examples
from thz_jax.training.eval_loop import compute_losses_and_detections

NUM_CLASSES = 2
NUM_SCANS = 2
SHARED_OVERRIDES = {
    "model.pretrained": "",
    "model.norm": "batch",
    "model.frozen_stages": 0,
    "model.min_score": 0,
    "model.width": 8,
}
OVERRIDES_BY_CONFIG: dict[str, dict[str, Any]] = {
    "compact": {"model.blocks": (1, 1, 1), "model.head_width": 16},
    "hem": {"model.depth": 10, "model.head_width": 16, "model.head_depth": 1},
    "yolov3": {"model.blocks": (1,) * 5, "model.neck_depth": 1},
    "yolov4": {"model.blocks": (1,) * 5, "model.neck_depth": 1},
    "frcnn_ohem": {"model.blocks": (1,) * 5, "model.head_width": 32, "model.proposals": 24, "model.regions": 12},
}
RELATIVE_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}


def get_tested_device() -> Any:
    return jax.devices()[0]


def make_batch() -> Batch:
    """Returns synthetic scans with one object each."""
    examples = []
    for seed in range(NUM_SCANS):
        pixels, annotations = draw_scan(np.random.default_rng(seed), [("GA", "C")])
        _, box_xyxy = annotations[1]  # the first annotation is the person
        targets = Targets(np.array([box_xyxy], np.float32), np.zeros(1, np.int32))
        examples.append(Batch(pad_to_canvas(pixels, SIZE_HW), targets))
    return stack_examples(examples)


def init_random_variables(detector: Detector) -> Variables:
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(partial(init_variables, detector))(jax.random.key(0, impl="rbg"))


def compute_outputs(detector: Detector, variables: Variables, batch: Batch, device: Any) -> np.ndarray:
    """Returns [2, batch_size]: the total loss and the highest score of each scan, computed on `device`."""
    variables, batch = jax.device_put((variables, batch), device)
    loss_terms, detections = jax.jit(partial(compute_losses_and_detections, detector))(variables, batch)
    return np.stack([sum(loss_terms.values()), detections.scores[:, 0]])


def measure_errors(config_name: str, batch: Batch, device: Any) -> dict[str, float]:
    """Returns the maximum relative error on `device` against float32 on the CPU, by precision."""
    settings = resolve_settings(load_config(config_name), SHARED_OVERRIDES | OVERRIDES_BY_CONFIG[config_name]).model
    reference_detector = settings.build(NUM_CLASSES)
    variables = init_random_variables(reference_detector)
    expected = compute_outputs(reference_detector, variables, batch, jax.devices("cpu")[0])
    errors = {}
    for precision in RELATIVE_TOLERANCES:
        if precision == "float32" and device.platform == "cpu":
            continue
        actual = compute_outputs(settings.build(NUM_CLASSES, getattr(jnp, precision)), variables, batch, device)
        errors[precision] = float(np.abs(actual / expected - 1).max())
    return errors


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=OVERRIDES_BY_CONFIG, default=list(OVERRIDES_BY_CONFIG))
    args = parser.parse_args(argv)
    batch = make_batch()
    device = get_tested_device()
    rows = []
    is_within_tolerance = True
    for config_name in args.only:
        errors = measure_errors(config_name, batch, device)
        is_within_tolerance &= all(error <= RELATIVE_TOLERANCES[precision] for precision, error in errors.items())
        cells = [f"{errors[name]:.0e}" if name in errors else "not measured" for name in RELATIVE_TOLERANCES]
        rows.append([config_name, *cells])
    print(f"Maximum relative error of losses and top scores, {device.device_kind} against float32 on the CPU:\n")
    print(Table("against_cpu", ["detector", *RELATIVE_TOLERANCES], rows).to_text())
    return 0 if is_within_tolerance else 1


if __name__ == "__main__":
    sys.exit(main())
