"""Combines trained models, or only their detections, into an ensemble, and splits an ensemble into its members."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from pydantic import ValidationError

from tfds_thz.errors import InputError
from thz_jax.detectors.ensemble import (
    EnsembleSettings,
    get_member_variables,
    merge_member_variables,
    weighted_box_fusion,
)
from thz_jax.detectors.interface import DetectorSettings, Variables
from thz_jax.inference.model_file import ModelCard
from thz_jax.metrics.detections import Detections
from thz_jax.structures.batch import ScoredBoxes
from thz_jax.structures.schema import StoredType, format_validation_error

_SHARED_CARD_FIELDS = ("classes", "single_class", "input_hw", "intensity_rule")


class EnsembleMember(NamedTuple):
    """A trained model and its weight in box fusion. `name` is used in error messages."""

    name: str
    card: ModelCard
    variables: Variables
    weight: float = 1.0


def split_ensemble(model: EnsembleMember) -> list[EnsembleMember]:
    """Returns the members of an ensemble, whose weights sum to `model.weight`, or `[model]` for a single network."""
    settings = model.card.model
    if not isinstance(settings, EnsembleSettings):
        return [model]
    return [
        EnsembleMember(
            name=model.name,
            card=model.card.model_copy(update={"model": member_settings, "calibration": {}}),
            variables=get_member_variables(model.variables, index),
            weight=model.weight * member_weight,
        )
        for index, (member_settings, member_weight) in enumerate(
            zip(settings.members, settings.normalized_weights, strict=True)
        )
    ]


def build_ensemble_settings(
    members: Sequence[DetectorSettings], weights: Sequence[float] | None = None, **fusion_options: Any
) -> EnsembleSettings:
    """Builds the settings of an ensemble. Raises `InputError` if they are invalid.

    Args:
      members: the settings of each member.
      weights: the weight of each member. By default they are equal.
      fusion_options: further fields of `EnsembleSettings`.
    """
    fields = {
        "members": tuple(members),
        "weights": weights or [1] * len(members),
        "nms_iou": members[0].nms_iou,
        "min_score": min(member.min_score for member in members),
        "max_detections": max(member.max_detections for member in members),
    }
    try:
        return EnsembleSettings.model_validate(fields | fusion_options)
    except ValidationError as error:
        raise InputError(f"invalid ensemble settings:{format_validation_error(error)}") from None


def fuse_member_detections(
    settings: EnsembleSettings, member_detections: Sequence[Sequence[Detections]]
) -> list[Detections]:
    """Approximates an ensemble's detections from those of its members, without running a network.

    Unlike in a real ensemble, boxes that a member's own `min_score` or NMS removed do not take part in the fusion.

    Args:
      settings: the ensemble's settings.
      member_detections: indexed by member, then by scan.

    Returns:
      The fused detections of each scan.
    """
    capacity = settings.max_detections
    fuse_boxes = jax.jit(
        partial(
            weighted_box_fusion,
            weights=settings.normalized_weights,
            iou_threshold=settings.vote_iou,
            power=settings.vote_power,
        )
    )

    def pad_to_capacity(array: np.ndarray) -> np.ndarray:
        array = array[:capacity]
        return np.concatenate([array, np.zeros((capacity - len(array), *array.shape[1:]), array.dtype)])

    fused_by_scan = []
    for scan_detections in zip(*member_detections, strict=True):
        member_boxes = [
            ScoredBoxes(*map(pad_to_capacity, (detections.boxes_xyxy, detections.scores, detections.labels)))
            for detections in scan_detections
        ]
        fused = Detections.from_unsorted(*fuse_boxes(member_boxes))
        keep_indices = np.flatnonzero((fused.scores > 0) & (fused.scores >= settings.min_score))
        fused_by_scan.append(fused.take(keep_indices[:capacity]))
    return fused_by_scan


def build_ensemble(
    models: Sequence[EnsembleMember], weight_dtype: StoredType | None = None, **fusion_options: Any
) -> tuple[ModelCard, Variables]:
    """Combines models into an uncalibrated ensemble. Nested ensembles are flattened.

    Args:
      models: at least two, with equal classes, input size and intensity rule.
      weight_dtype: the dtype of the kernels in the model file. By default the most precise one among the members.
      fusion_options: fields of `EnsembleSettings`.
    """
    _check_members_compatible(models)
    members = [member for model in models for member in split_ensemble(model)]
    cards = [member.card for member in members]
    settings = build_ensemble_settings(
        [card.model for card in cards], [member.weight for member in members], **fusion_options
    )
    if weight_dtype is None:
        weight_dtype = max((card.stored_kernels for card in cards), key=lambda dtype: np.dtype(dtype).itemsize)
    split_rules = {card.split_rule for card in cards}
    ensemble_card = ModelCard(
        **cards[0].model_dump(include={*_SHARED_CARD_FIELDS, "step", "max_pfa", "views"}),
        model=settings,
        # A subject is held out only if no member was trained on them.
        holdout_subjects=tuple(
            subject for subject in cards[0].holdout_subjects if all(subject in card.holdout_subjects for card in cards)
        ),
        split_rule=cards[0].split_rule if len(split_rules) == 1 else None,
        trained_on=tuple(sorted({fingerprint for card in cards for fingerprint in card.trained_on})),
        stored_kernels=weight_dtype,
    )
    return ensemble_card, merge_member_variables([member.variables for member in members])


def _check_members_compatible(models: Sequence[EnsembleMember]) -> None:
    if len(models) < 2:
        raise InputError(f"an ensemble needs at least two models, got {len(models)}")
    first_model = models[0]
    for model in models[1:]:
        for field in _SHARED_CARD_FIELDS:
            expected = getattr(first_model.card, field)
            actual = getattr(model.card, field)
            if actual != expected:
                raise InputError(
                    f"the members of an ensemble must agree in {field}, "
                    f"but {first_model.name} has {expected} and {model.name} has {actual}"
                )
