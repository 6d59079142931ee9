"""The thz-jax backend: runs the same functions as training, hard example mining and prediction."""

from functools import partial
from pathlib import Path
from typing import cast, get_args

import jax
import numpy as np

import thz_jax
from speed import (
    BOXES_XYXY,
    NUM_CLASSES,
    SCAN_HW,
    SHIPPED_MODELS,
    BenchmarkCase,
    DeviceInfo,
    Workload,
    generate_random_scans,
)
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.letterbox import pad_to_canvas
from thz_jax.detectors.interface import (
    Detector,
    Variables,
    detect_objects,
    init_variables,
    prepare_inference_variables,
)
from thz_jax.devices.precision import Precision
from thz_jax.nets.layers import FastPath
from thz_jax.structures.batch import Batch, Targets, stack_examples
from thz_jax.training.eval_loop import compute_losses_and_detections
from thz_jax.training.step import create_train_state, make_optimizer, make_train_step

_DISABLED_FAST_PATHS_BY_MODE = {"plain": get_args(FastPath), "no windows": ("windows",)}
_CLASS_PRIOR_LOGIT = -4.6  # a prior probability of 0.01, as at the start of training and in torchvision


def prepare_workload(case: BenchmarkCase, scan_file: Path | None = None) -> Workload:
    """Returns the workload of `case`. Only the tasks in `SHIPPED_MODELS` need `scan_file`."""
    if case.task in SHIPPED_MODELS:
        assert scan_file, f"the task {case.task} requires scan_file"
        model_name, fast = SHIPPED_MODELS[case.task]
        model = thz_jax.load(model_name, fast=fast, precision=cast(Precision, case.mode))
        return partial(model.detect, scan_file)

    # With min_score=0 every spatial position is a candidate, so the box head cannot skip any.
    min_score = 0 if case.mode == "crowded" else 0.05
    settings = resolve_settings(load_config("hem"), {"model.min_score": min_score})
    precision = cast(Precision, case.mode) if case.mode in get_args(Precision) else "auto"
    detector = settings.model.build_with_precision(precision, NUM_CLASSES)
    disabled_paths = _DISABLED_FAST_PATHS_BY_MODE.get(case.mode, ())
    detector = detector.clone(fast_paths=tuple(path for path in detector.fast_paths if path not in disabled_paths))
    variables = _make_random_variables(detector)
    targets = Targets(BOXES_XYXY, np.arange(len(BOXES_XYXY), dtype=np.int32))
    scans = generate_random_scans(case.batch_size)
    batch = stack_examples([Batch(pad_to_canvas(scan, SCAN_HW), targets) for scan in scans])

    if case.task == "inference":
        variables = prepare_inference_variables(detector, variables)
        run_inference = jax.jit(lambda variables, images: detect_objects(detector, variables, images, fast=True)[0])
        return lambda: jax.device_get(run_inference(variables, batch.images))
    if case.task == "mining":
        run_mining = jax.jit(partial(compute_losses_and_detections, detector))
        return lambda: jax.device_get(run_mining(variables, batch))

    optimizer = make_optimizer(settings.with_overrides(train={"learning_rate": 1e-6}).train, 10_000)
    state = jax.jit(lambda variables: create_train_state(variables, optimizer, 0))(variables)
    train_step = make_train_step(detector, optimizer, settings.train, 0)

    def run_train_step() -> float:
        nonlocal state
        state, losses = train_step(state, [batch])
        jax.block_until_ready((state, losses))
        return float(sum(jax.device_get(losses).values()))

    return run_train_step


def _make_random_variables(detector: Detector) -> Variables:
    """Returns random weights on the device, without compiling the detector's initializer."""
    rng = np.random.default_rng(0)

    def sample_array(spec: jax.ShapeDtypeStruct) -> np.ndarray:
        offset = 0.1 if spec.ndim == 1 else 0.0  # keeps the variances and scales of the norms positive
        return (rng.normal(0, 0.01, spec.shape) + offset).astype(spec.dtype)

    variables = jax.tree.map(sample_array, jax.eval_shape(partial(init_variables, detector), jax.random.key(0)))
    variables["params"]["class_head"]["out"]["bias"][:] = _CLASS_PRIOR_LOGIT
    return jax.device_put(variables)


def get_device_info() -> DeviceInfo:
    device = jax.local_devices()[0]
    memory_stats = device.memory_stats() or {}
    return DeviceInfo(f"{device.device_kind}, JAX {jax.__version__}", memory_stats.get("peak_bytes_in_use"))
