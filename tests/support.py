"""Factories, subprocess runners and reference implementations that the tests share."""

import os
import subprocess
import sys

import jax
import numpy as np
from PIL import Image

from tfds_thz.files.atomic import write_json
from tfds_thz.records import ScanRecord
from tfds_thz.scans.images import convert_array, convert_pil_image
from tfds_thz.scans.intensity import LATEST_INTENSITY_RULE
from tfds_thz.synthetic import SYNTHETIC_CLASSES
from thz_jax.config import load_config, resolve_settings
from thz_jax.detectors.interface import init_variables
from thz_jax.metrics.coco import to_coco_results
from thz_jax.metrics.detections import Detections

CLASSES_FLAG = "--classes=" + ",".join(SYNTHETIC_CLASSES)
TINY_OVERRIDES = {
    "model.width": "8",
    "model.max_level": "3",
    "model.head_width": "16",
    "train.batch_size": "4",
    "train.epochs": "8",
    "train.learning_rate": "0.01",
    "train.average_decay": "0.8",
    "hem.loops": "1",
    "hem.patience": "2",
    "eval.splits": "val",
}


def make_tiny_settings(voc, **overrides):
    """Returns the settings of a tiny RetinaNet. A keyword such as `hem__ratio` overrides the field `hem.ratio`."""
    dotted_overrides = {name.replace("__", "."): str(value) for name, value in overrides.items()}
    return resolve_settings(load_config("demo"), {**TINY_OVERRIDES, "data.source": str(voc), **dotted_overrides})


def make_tiny_flags(voc, workdir):
    """Returns the arguments of `thz train` that are equivalent to `make_tiny_settings`."""
    overrides = {**TINY_OVERRIDES, "data.source": voc}
    override_flags = [f"--config.{field}={value}" for field, value in overrides.items()]
    return ["--config=demo", f"--workdir={workdir}", *override_flags]


def train_tiny_model(voc, workdir, **overrides):
    """Trains and evaluates `make_tiny_settings(voc, **overrides)` in `workdir`, and returns `workdir`."""
    from thz_jax.experiments.run import run_experiment

    run_experiment(make_tiny_settings(voc, **overrides), workdir)
    return workdir


def make_environment(device_count=None):
    """Returns the environment of a subprocess, optionally with `device_count` virtual CPU devices."""
    environment = dict(os.environ)
    if device_count:
        environment.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(device_count))
    return environment


def run_python(*args, device_count=None):
    """Runs the interpreter with `args`, and returns the `CompletedProcess` with its output as text."""
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=make_environment(device_count), timeout=900)


def make_random_variables(detector):
    """Returns random variables without compiling. They are large enough that every layer affects the output."""
    rng = np.random.default_rng(0)

    def sample_array(spec):
        if spec.ndim > 1:
            fan_in = np.prod(spec.shape[:-1])
            return rng.normal(0, fan_in**-0.5, spec.shape).astype(np.float32)
        return rng.uniform(0.2, 0.5, spec.shape).astype(np.float32)

    return jax.tree.map(sample_array, jax.eval_shape(lambda: init_variables(detector, jax.random.key(0))))


def write_files(directory, files):
    """Writes `files`, a mapping from relative path to text or bytes, and returns `directory`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def write_detections(path, detections_by_id):
    """Writes a COCO results file."""
    rows = [row for image_id, detections in detections_by_id.items() for row in to_coco_results(image_id, detections)]
    write_json(path, rows, indent=None)


def convert_to_pixels(scan, rule=LATEST_INTENSITY_RULE):
    """Returns the uint8 pixels [H, W] of a PIL image or an array, under the intensity rule `rule`."""
    if isinstance(scan, Image.Image):
        return convert_pil_image(scan, "the image", rule).pixels
    return convert_array(scan, rule).pixels


def make_record(*objects, id="scan", difficult=None, person=None, size_hw=(200, 100)):
    """Returns a `ScanRecord`. Each object is (label, x1, y1, x2, y2), and `person` is the subject's box."""
    table = np.array(objects, np.float32).reshape(-1, 5)
    boxes_xyxy = table[:, 1:]
    labels = table[:, 0].astype(int)
    is_difficult = np.array(difficult or [False] * len(table), bool)
    person_xyxy = np.array(person) if person else None
    return ScanRecord(id, size_hw, f"print of {id}", boxes_xyxy, labels, is_difficult, person_xyxy)


def make_detections(*boxes):
    """Returns `Detections`. Each box is (label, score, x1, y1, x2, y2)."""
    table = np.array(boxes, float).reshape(-1, 6)
    return Detections.from_unsorted(table[:, 2:], table[:, 1], table[:, 0])


def make_random_boxes(rng, count, side=100):
    """Returns float32 xyxy boxes [count, 4] whose top-left corners lie in a square of length `side`."""
    top_left = rng.uniform(0, side, (count, 2))
    return np.hstack([top_left, top_left + rng.uniform(1, side / 2, (count, 2))]).astype(np.float32)


def reference_iou(box_a, box_b):
    """Returns the IoU of two xyxy boxes."""
    width = max(0, min(box_a[2], box_b[2]) - max(box_a[0], box_b[0]))
    height = max(0, min(box_a[3], box_b[3]) - max(box_a[1], box_b[1]))
    intersection = width * height
    area_a = (box_a[2] - box_a[0]) * (box_a[3] - box_a[1])
    area_b = (box_b[2] - box_b[0]) * (box_b[3] - box_b[1])
    return intersection / (area_a + area_b - intersection)


def reference_nms(boxes, scores, groups, threshold):
    """Returns the indices that greedy NMS keeps within each group, in descending order of score."""
    kept_indices = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index]):
        competitors = [kept for kept in kept_indices if groups[kept] == groups[index]]
        if all(reference_iou(boxes[index], boxes[kept]) <= threshold for kept in competitors):
            kept_indices.append(index)
    return kept_indices
