"""Exports a model as one graph, from raw scan to boxes and verdict, in formats that run without thz-jax."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr_consts

from tfds_thz.errors import InputError
from tfds_thz.files.output import prepare_output_file
from tfds_thz.scans.intensity import normalize_intensity_in_graph
from thz_jax.inference.preprocessing import DeviceInput, preprocess_without_size_check
from thz_jax.inference.programs import run_networks
from thz_jax.inference.result import ALARM, CLEAR, UNSUITABLE
from thz_jax.inference.trace_cache import is_builtin

if TYPE_CHECKING:
    from thz_jax.inference.model import Model

ExportFormat = Literal["onnx", "stablehlo"]
ScanDtype = Literal["uint8", "uint16", "float32"]
FORMAT_VERSION = 2
ONNX_OPSET = 23
OUTPUT_NAMES = ("boxes_xyxy", "scores", "labels", "verdict")
VERDICTS = (CLEAR, ALARM, UNSUITABLE)
"""The `verdict` output is an index into this tuple."""


def make_input_spec(size_hw: tuple[int, int], dtype: ScanDtype, batch_size: int | None) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of an export's input. Raises `InputError` if `dtype` or `batch_size` is invalid."""
    if dtype not in get_args(ScanDtype):
        raise InputError(f"dtype must be one of {', '.join(get_args(ScanDtype))}, got {dtype!r}")
    if batch_size is None:
        return jax.ShapeDtypeStruct(size_hw, np.dtype(dtype))
    if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise InputError(f"batch_size must be a positive integer, got {batch_size!r}")
    return jax.ShapeDtypeStruct((int(batch_size), *size_hw), np.dtype(dtype))


def write_export(model: "Model", path: Path, format: ExportFormat | None, input_spec: jax.ShapeDtypeStruct) -> Path:
    """Exports `model` for scans of `input_spec`, and returns `path`. `format` defaults to the suffix of `path`."""
    if format and format not in EXPORTERS:
        raise InputError(f"format must be one of {', '.join(EXPORTERS)}, got {format!r}")
    exporter = EXPORTERS.get(format or path.suffix.lower().removeprefix("."))
    if exporter is None:
        raise InputError(f"{path} must end in .onnx or .stablehlo, unless format is given")
    if path.suffix == ".safetensors":
        raise InputError(f"{path} has the suffix of a trained model; choose another suffix for the export")
    write_output = prepare_output_file(path, "export", [model.path])
    write_output(exporter(model, input_spec))
    return path


def build_inference_function(model: "Model") -> Callable[[Array], tuple[Array, ...]]:
    """Returns a traceable float32 function that includes preprocessing, input validation and NMS.

    The function takes a greyscale scan [H, W]. It returns boxes [K, 4] in the scan's pixels, descending scores [K] that
    are 0 for padding, labels [K], and the verdict as an index into `VERDICTS`. For scans [B, H, W], each output has a
    leading batch axis.
    """
    detector = model.card.model.build(len(model.classes), jnp.float32).clone(fast_paths=())
    # A plug-in may index a variable with a tracer or use its `.at`, which a NumPy array does not support.
    variables = model.variables if is_builtin(model.card.model) else jax.device_put(model.variables)

    def preprocess_scan(scan: Array) -> tuple[DeviceInput, Array, Array, Array]:
        pixels, is_readable = normalize_intensity_in_graph(scan, model.card.intensity_rule, _get_top_k_ascending)
        network_input = preprocess_without_size_check(pixels, model.input_validator, model.card.input_hw)
        return network_input.device_input, network_input.window_xyxy, is_readable, network_input.is_suitable

    def predict_batch(
        inputs: DeviceInput, window_xyxy: Array, is_readable: Array, is_suitable: Array
    ) -> tuple[Array, ...]:
        threshold = model.input_validator.damage_threshold
        detections, _, damage_peak = run_networks(detector, model.fast, threshold is not None, variables, inputs)
        if damage_peak is not None:
            is_suitable &= damage_peak.score <= threshold
        window_xy = window_xyxy[:, None, :2]
        window_wh = window_xyxy[:, None, 2:] - window_xy
        boxes_xyxy = detections.boxes_xyxy * jnp.tile(window_wh, (1, 1, 2)) + jnp.tile(window_xy, (1, 1, 2))

        top_score = detections.scores[:, 0]
        is_alarm = is_readable & (top_score > 0) & (top_score >= model.operating_point.threshold)
        # `top_score >= 0` is False for NaN, which must never result in a clear verdict.
        may_clear = is_readable & is_suitable & (top_score >= 0) & (not model.validation_failure_reason)
        verdict_without_alarm = jnp.where(may_clear, VERDICTS.index(CLEAR), VERDICTS.index(UNSUITABLE))
        verdict = jnp.where(is_alarm, VERDICTS.index(ALARM), verdict_without_alarm)
        return boxes_xyxy, detections.scores, detections.labels, verdict.astype(jnp.int32)

    def predict_scans(scans: Array) -> tuple[Array, ...]:
        if scans.ndim == 3:
            return predict_batch(*jax.lax.map(preprocess_scan, scans))
        batch = jax.tree.map(lambda array: jnp.asarray(array)[None], preprocess_scan(scans))
        return tuple(output[0] for output in predict_batch(*batch))

    return predict_scans


def _get_top_k_ascending(values: Array, count: int) -> Array:
    return jnp.flip(jax.lax.top_k(values, count)[0])


def build_metadata(model: "Model", input_spec: jax.ShapeDtypeStruct) -> dict[str, object]:
    """Returns the JSON-serializable metadata of an export whose input has the shape and dtype of `input_spec`."""
    return {
        "format_version": FORMAT_VERSION,
        "classes": model.classes,
        "operating_point": model.operating_point.model_dump(),
        "mode": model.mode,
        "precision": "float32",
        "verdicts": VERDICTS,
        "scan_hw": input_spec.shape[-2:],
        "batch_size": input_spec.shape[0] if input_spec.ndim == 3 else None,
        "scan_dtype": input_spec.dtype.name,
    }


def export_onnx(model: "Model", input_spec: jax.ShapeDtypeStruct) -> bytes:
    """Returns a serialized ONNX model for scans of `input_spec`. Each metadata property is JSON text."""
    try:
        import jax2onnx
        import onnx
    except ImportError:
        raise InputError('ONNX export needs the onnx extra: in a clone of thz-jax, run pip install ".[onnx]"') from None
    onnx_model = jax2onnx.to_onnx(
        _eliminate_dead_code(build_inference_function(model)),
        [input_spec],
        model_name="thz_jax",
        opset=ONNX_OPSET,
        input_names=["scan"],
        output_names=list(OUTPUT_NAMES),
    )
    # The converter leaves stale shapes of intermediate values and unused initializers. Runtimes warn about both.
    del onnx_model.graph.value_info[:]
    _remove_unused_initializers(onnx_model.graph)
    properties = {name: json.dumps(value) for name, value in build_metadata(model, input_spec).items()}
    onnx.helper.set_model_props(onnx_model, properties)
    return bytes(onnx_model.SerializeToString())


def _eliminate_dead_code(function: Callable[[Array], tuple[Array, ...]]) -> Callable[[Array], tuple[Array, ...]]:
    """Returns `function` without the operations that its outputs do not depend on, which jax2onnx would convert.

    A wrapped NNX module runs its random initializers in every call, and these have no equivalent in the opset.
    """

    def call_pruned(scans: Array) -> tuple[Array, ...]:
        jaxpr = jax.make_jaxpr(function)(scans)
        pruned_jaxpr, *_ = dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.out_avals))
        return tuple(jaxpr_as_fun(pruned_jaxpr)(scans))

    return call_pruned


def _remove_unused_initializers(graph: Any) -> set[str]:
    """Prunes an ONNX graph and its subgraphs in place, and returns the names of the values that they use."""
    used_names = {output.name for output in graph.output}
    for node in graph.node:
        used_names.update(node.input)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                used_names.update(_remove_unused_initializers(attribute.g))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    return used_names


def export_stablehlo(model: "Model", input_spec: jax.ShapeDtypeStruct) -> bytes:
    """Returns the bytes for `jax.export.deserialize`, for scans of `input_spec`.

    The format has no metadata field, so the metadata is stored as JSON in the function's name.
    """
    function = build_inference_function(model)
    function.__name__ = json.dumps(build_metadata(model, input_spec))
    export_function = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))
    with omit_source_locations():
        return bytes(export_function(input_spec).serialize())


@contextlib.contextmanager
def omit_source_locations() -> Iterator[None]:
    """Stops JAX from recording the traceback of each operation, which would leak local paths into an export."""
    option = "jax_traceback_in_locations_limit"
    previous_limit = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, previous_limit)


EXPORTERS = {"onnx": export_onnx, "stablehlo": export_stablehlo}
