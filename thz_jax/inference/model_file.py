"""The model file: one safetensors file with the weights, and a `ModelCard` in its metadata. Loading it runs no code."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from pydantic import Field, PositiveInt, ValidationError

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import parse_json, write_atomic
from tfds_thz.files.remote import as_path, ensure_local_file, require_local_path
from tfds_thz.options import SplitRule
from thz_jax.detectors import ModelSettings
from thz_jax.detectors.interface import DetectorSettings, Variables
from thz_jax.detectors.variables import get_state_collections
from thz_jax.inference.quantization import compress_weights, decompress_weights, dequantize_weights, quantize_weights
from thz_jax.metrics.operating_point import DEFAULT_MAX_PFA, Calibration
from thz_jax.migrations.model_card import upgrade_model_card
from thz_jax.quality.drift_baseline import DriftBaseline
from thz_jax.quality.input_validation import InputValidator
from thz_jax.structures.schema import Schema, StoredType, format_validation_error

MODEL_FILE = "model.safetensors"
FORMAT_VERSION = 6
SHIPPED_FILE = Path(__file__).parents[1] / "shipped" / MODEL_FILE
SHIPPED_FAST_FILE = SHIPPED_FILE.with_name("fast.safetensors")
SHIPPED_MODELS = {"shipped": SHIPPED_FILE, "shipped_fast": SHIPPED_FAST_FILE}
Mode = Literal["accurate", "fast"]
"""The mode "fast" disables test-time augmentation (TTA)."""
_METADATA_KEY = "thz_jax"


class ModelCard(Schema):
    """Everything that a model file stores besides the weights.

    Attributes:
      format_version: the model format of the file that the card was read from.
      model: the detector's settings.
      classes: the annotated class names.
      single_class: whether the model detects all of `classes` as one class.
      holdout_subjects: the subjects that were excluded from training.
      input_hw: the network's input size.
      intensity_rule: the `data.intensity_rule` used in training.
      split_rule: the `data.split_rule` used in training. It is None, and evaluation infers it from `trained_on`, if the
        weights come from a file of format 5 or earlier or from runs with different rules.
      step: the training step of the weights.
      stored_kernels: the dtype of the kernels in the file.
      max_pfa: the default limit on the false alarm probability.
      calibration: for each mode, the validation scores from which the alarm threshold is chosen.
      suitability: the input limits, fitted to the training scans.
      scanner: the baseline for drift detection.
      views: the views per person in the training set, as names or as a count. A person with a missing view is not
        clear.
      trained_on: the fingerprints of the training scans, including those of the model that training started from.
    """

    format_version: int = FORMAT_VERSION
    model: ModelSettings
    classes: tuple[str, ...]
    single_class: bool = False
    holdout_subjects: tuple[str, ...] = ()
    input_hw: tuple[int, int]
    intensity_rule: Literal[1, 2] = 2
    split_rule: SplitRule | None = None
    step: int
    stored_kernels: StoredType = "float32"
    max_pfa: float = DEFAULT_MAX_PFA
    calibration: dict[Mode, Calibration] = {}  # noqa: RUF012 (pydantic copies defaults)
    suitability: InputValidator | None = None
    scanner: DriftBaseline | None = None
    views: Annotated[tuple[str, ...], Field(min_length=1)] | PositiveInt = ("front", "back")
    trained_on: tuple[str, ...]


def compute_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    """Returns the CRC-32 of the contents of `arrays`, in the order of their names."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def compute_weights_checksum(variables: Variables) -> int:
    """Returns the CRC-32 of a model's variables."""
    return compute_checksum(_flatten_variables(variables))


def _flatten_variables(variables: Variables) -> dict[str, np.ndarray]:
    """Returns the arrays by their names in a model file, which are their paths joined by "/".

    A path that this would not preserve is named by its JSON list: one with an integer key, as in an `nnx.List`, or with
    a "/" or the ":" that starts the suffixes of quantization.
    """
    arrays = {}
    for path, array in flatten_dict(variables).items():
        is_joinable = all(isinstance(key, str) and "/" not in key and ":" not in key for key in path)
        arrays["/".join(path) if is_joinable else json.dumps(path)] = array
    return arrays


def _quantize_variables(variables: Variables, weight_dtype: StoredType) -> dict[str, np.ndarray]:
    """Returns the arrays of a model file before compression. State, such as statistics, is stored exactly."""
    state = get_state_collections(variables)
    weights = {name: tree for name, tree in variables.items() if name not in state}
    quantized_weights = quantize_weights(_flatten_variables(weights), weight_dtype)
    return quantized_weights | quantize_weights(_flatten_variables(state), "float32")


def _dequantize_variables(quantized: Mapping[str, np.ndarray]) -> Variables:
    """Inverts `_quantize_variables`, up to rounding."""
    arrays_by_path = {
        tuple(parse_json(name) if name.startswith("[") else name.split("/")): array
        for name, array in dequantize_weights(quantized).items()
    }
    return unflatten_dict(arrays_by_path)


def round_trip_weights(card: ModelCard, variables: Variables) -> Variables:
    """Returns `variables` as saving and loading would, so that metrics and thresholds match the stored weights."""
    return _dequantize_variables(_quantize_variables(variables, card.stored_kernels))


def check_model_can_be_saved(settings: DetectorSettings, variables: Variables) -> None:
    """Raises `InputError` unless a model file and a checkpoint can store a plug-in's settings and variables.

    Args:
      settings: the detector's settings, after `fitted_to`.
      variables: the result of `init_variables`. Only shapes and dtypes are read, so `jax.eval_shape` suffices.
    """
    errors = []
    try:
        DetectorSettings.resolve_kind(parse_json(settings.model_dump_json(warnings=False)))
    except ValueError as error:  # the base class of pydantic's validation and serialization errors
        errors.append(f"its settings must round-trip through JSON: {error}")
    for path, leaf in flatten_dict(variables).items():
        name = "/".join(map(str, path))
        if not all(isinstance(key, str | int) for key in path):
            errors.append(f"the keys of {name} must be strings or integers")
        elif not hasattr(leaf, "dtype"):
            errors.append(f"{name} must be an array or a dict of arrays, got {type(leaf).__name__}")
        elif not (isinstance(leaf.dtype, np.dtype) and leaf.dtype.kind in "biuf" and leaf.size):
            errors.append(
                f"{name} must be a non-empty bool, integer or float array, got {leaf.dtype}{list(leaf.shape)}"
            )
    if errors:
        raise InputError("\n  ".join([f"a model of kind {settings.kind!r} cannot be saved:", *errors]))


def check_new_model_path(path: Path) -> Path:
    """Returns `path` if a new model may be written to it, and otherwise raises `InputError`.

    Call it before any expensive work whose result would be lost.
    """
    require_local_path(path)
    if path.suffix != ".safetensors":
        raise InputError(f"the path of a model file must end in .safetensors, got {path}")
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and a model is never overwritten. Choose another name.")
    return path


def save_model(path: Path, card: ModelCard, variables: Variables) -> None:
    """Writes a model file atomically, in the current format, with kernels of dtype `card.stored_kernels`."""
    arrays = compress_weights(_quantize_variables(variables, card.stored_kernels))
    card_fields = {**card.model_dump(mode="json"), "format_version": max(card.format_version, FORMAT_VERSION)}
    metadata = json.dumps({"card": card_fields, "crc32": compute_checksum(arrays)})
    write_atomic(path, safetensors.numpy.save(arrays, {_METADATA_KEY: metadata}))


def resolve_model_path(model: str | os.PathLike[str] | None, fast: bool = False) -> Path:
    """Returns the path of a model's file. Raises `InputError` if there is none.

    Args:
      model: a run directory, a model file, or a key of `SHIPPED_MODELS`. An existing path takes precedence over a key.
      fast: if `model` is None, select "shipped_fast" and not "shipped".
    """
    if model is None:
        return SHIPPED_FAST_FILE if fast else SHIPPED_FILE
    if isinstance(model, str) and model in SHIPPED_MODELS and not Path(model).exists():
        return SHIPPED_MODELS[model]
    path = as_path(model)
    if not path.exists():
        raise InputError(
            f"the model {path} does not exist. Expected a run directory, a .safetensors file, or one of the names "
            f"{', '.join(SHIPPED_MODELS)}. To use another detector, train it first (thz train --config=NAME)."
        )
    if not path.is_dir():
        return path
    if not (path / MODEL_FILE).exists():
        raise InputError(
            f"{path} contains no {MODEL_FILE}: it is not a run directory, or its run has not been validated yet"
        )
    return path / MODEL_FILE


def get_model_name(path: Path) -> str:
    """Returns the display name of the model file at `path`. It omits the location, because outputs may be shared."""
    for name, shipped_path in SHIPPED_MODELS.items():
        if path == shipped_path:
            return name
    return path.resolve().parent.name if path.name == MODEL_FILE else path.name


def read_model(path: Path) -> tuple[ModelCard, Variables]:
    """Reads a model file of the current or an earlier format.

    Returns:
      The upgraded card, and the variables as NumPy arrays, with floats as float32.

    Raises:
      InputError: if the file is not a model, is corrupt, or has a newer format.
    """
    invalid_file_message = f"{path} is not a thz-jax model, or is corrupt"
    try:
        with ensure_local_file(path) as local_path, safetensors.safe_open(local_path, "numpy") as file:
            metadata = parse_json(file.metadata()[_METADATA_KEY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        version = int(metadata["card"]["format_version"])
        expected_checksum = metadata["crc32"]
    except (safetensors.SafetensorError, TypeError, KeyError, ValueError):
        raise InputError(invalid_file_message) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has model format {version}, but this thz-jax reads formats up to {FORMAT_VERSION}. "
            "Upgrade thz-jax."
        )
    if compute_checksum(arrays) != expected_checksum:
        raise InputError(f"{path} is corrupt: its weights do not match their checksum")
    try:
        card = ModelCard.model_validate(upgrade_model_card(metadata["card"], version))
        return card, _dequantize_variables(decompress_weights(arrays))
    except ValidationError as error:
        raise InputError(f"{path} has an invalid model card:{format_validation_error(error)}") from None
    except (TypeError, KeyError, AttributeError, ValueError, zlib.error):  # its structure does not match its format
        raise InputError(invalid_file_message) from None
