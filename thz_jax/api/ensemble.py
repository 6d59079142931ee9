"""Combines several model files into one calibrated ensemble."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np

from tfds_thz.errors import InputError
from tfds_thz.files.remote import AnyPath
from tfds_thz.files.sources import SourcePaths
from tfds_thz.logs import get_logger
from thz_jax.api.calibration import save_new_model
from thz_jax.devices.precision import Precision
from thz_jax.evaluation.source_calibration import calibrate_on_source
from thz_jax.inference.ensemble import EnsembleMember, build_ensemble
from thz_jax.inference.model import Model, load, validate_size_hw
from thz_jax.inference.model_file import (
    ModelCard,
    check_new_model_path,
    get_model_name,
    read_model,
    resolve_model_path,
    round_trip_weights,
)
from thz_jax.structures.schema import StoredType

logger = get_logger(__name__)


def combine_models(
    models: Sequence[AnyPath],
    out: AnyPath,
    source: SourcePaths = "",
    *,
    weights: Sequence[float] | np.ndarray | None = None,
    vote_iou: float = 0.5,
    vote_power: float = 1.0,
    one_pass: bool = False,
    kernels: StoredType | None = None,
    precision: Precision = "auto",
    scan_size_hw: tuple[int, int] | None = None,
    **data: Any,
) -> Model:
    """Combines models into an ensemble with weighted box fusion, calibrates it, and writes it to one model file.

    Args:
      models: at least two run directories, model files or names ("shipped", "shipped_fast"), with the same classes.
      out: the path of a new file, ending in .safetensors.
      source: annotated scans, by default the public dataset. The val split sets the threshold; if the source defines
        no split and contains no member's training scans, all of its scans do. The input limits and the expected views
        are fitted only if its train split has all training scans of all members, and are otherwise a member's.
      weights: the weight of each model in the fusion. By default they are equal.
      vote_iou: the IoU above which boxes are fused into one.
      vote_power: the exponent of the power mean of the scores. Above 1, a single confident member has more influence.
      one_pass: disable test-time augmentation (TTA) in every member, as `fast` does.
      kernels: the dtype of the kernels in the file: "float32", "float16" or "int8". By default the most precise one
        among the members.
      precision: the compute precision, as in `thz_jax.load`.
      scan_size_hw: the size of the source's scans, as in `thz_jax.load`.
      data: further fields of the config's `data` group.

    Returns:
      The ensemble, loaded from `out`.

    Example:
      ensemble = thz_jax.combine_models(["runs/a", "runs/b"], "ensemble.safetensors", "my_scans", weights=[2, 1])
      print(ensemble.alarm_rule)
    """
    output_path = check_new_model_path(Path(out).expanduser())
    if isinstance(models, str | os.PathLike):
        raise InputError(f"models must be a list of at least two models, got the single path {os.fspath(models)!r}")
    member_weights = _convert_weights(weights, len(models))
    if scan_size_hw is not None:
        scan_size_hw = validate_size_hw(scan_size_hw, "scan_size_hw")

    members = []
    for model, weight in zip(models, member_weights, strict=True):
        model_path = resolve_model_path(model)
        member_card, member_variables = read_model(model_path)
        members.append(EnsembleMember(get_model_name(model_path), member_card, member_variables, weight))
    card, variables = build_ensemble(
        members, weight_dtype=kernels, vote_iou=vote_iou, vote_power=vote_power, one_pass=one_pass
    )
    variables = round_trip_weights(card, variables)

    card = _inherit_statistics(card, [member.card for member in members])
    data_overrides = {"source": source, **data}
    result = calibrate_on_source(output_path.name, card, variables, data_overrides, precision, scan_size_hw)
    logger.info(result.statistics_note)
    save_new_model(output_path, result.card, variables)
    return load(output_path, precision=precision, scan_size_hw=scan_size_hw)


def _convert_weights(weights: Sequence[float] | np.ndarray | None, model_count: int) -> list[float]:
    """Returns one Python float for each model, from a sequence or any array."""
    if weights is None:
        return [1.0] * model_count
    array = np.asarray(weights, object)
    if array.ndim != 1 or not all(isinstance(weight, SupportsFloat) for weight in array):
        raise InputError(f"weights must be a sequence or a 1-D array of numbers, got {weights!r}")
    if len(array) != model_count:
        raise InputError(f"{model_count} models need as many weights, got {len(array)}")
    return [float(weight) for weight in array]


def _inherit_statistics(card: ModelCard, member_cards: Sequence[ModelCard]) -> ModelCard:
    """Returns `card` with the training-set statistics of the first member that has them, and the most views of any."""
    fitted_card = next((member_card for member_card in member_cards if member_card.suitability), member_cards[0])
    views = max(
        (member_card.views for member_card in member_cards),
        key=lambda views: views if isinstance(views, int) else len(views),
    )
    return card.model_copy(
        update={"suitability": fitted_card.suitability, "scanner": fitted_card.scanner, "views": views}
    )
