"""Opens the dataset on which models or detections files are evaluated."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from tfds_thz.classes import CLASSES, PERSON_NAME, build_label_map, normalize_name
from tfds_thz.dataset.merged_source import open_source
from tfds_thz.errors import InputError
from tfds_thz.splits.assignment import ALL_SPLITS
from thz_jax.data.dataset import Dataset, HoldoutSubjectsNotFoundError, open_dataset
from thz_jax.data.settings import DataSettings
from thz_jax.migrations.split_rule import infer_split_rule
from thz_jax.structures.schema import format_validation_error

if TYPE_CHECKING:
    from thz_jax.inference.model_file import ModelCard

_INHERITED_FIELDS = {"classes", "holdout_subjects", "intensity_rule"}
_MAX_UNNAMED_CLASSES = 10_000


def load_eval_dataset(cards: Sequence["ModelCard"], overrides: Mapping[str, Any]) -> Dataset:
    """Opens a dataset with the classes, held-out subjects and intensity rule of the first model.

    If that model was trained on this source, the dataset has the split that it was trained with. A single-class
    dataset accepts any classes, in the models and in the source. It is the default if any model is single-class.

    Args:
      cards: of the models to be evaluated. Empty if only detections files are evaluated.
      overrides: fields of `DataSettings`, including `source`. They take precedence over the model's.

    Raises:
      InputError: if `overrides` are invalid, or a model detects other classes than the dataset has.
    """
    inherited_fields = cards[0].model_dump(include=_INHERITED_FIELDS) if cards else {}
    inherited_fields["single_class"] = any(card.single_class for card in cards)
    try:
        settings = DataSettings.model_validate({**inherited_fields, **overrides})
    except ValidationError as error:
        raise InputError(f"invalid data options:{format_validation_error(error)}") from None
    _check_classes(cards, settings)  # before the dataset is prepared, which is slow
    if settings.single_class and "classes" not in overrides:
        settings = settings.model_copy(update={"classes": _find_classes_covering_source(settings)})

    def open_with_split_rule(split_rule: int) -> Dataset:
        rule_settings = settings.model_copy(update={"split_rule": split_rule})
        try:
            dataset = open_dataset(rule_settings)
        except HoldoutSubjectsNotFoundError:
            if "holdout_subjects" in overrides:
                raise
            # The subjects that the model held out belong to another source.
            dataset = open_dataset(rule_settings.model_copy(update={"holdout_subjects": ()}))
        _check_classes(cards, dataset.settings)  # the source's own class list may have replaced the default
        return dataset

    if not cards or "split_rule" in overrides:
        return open_with_split_rule(settings.split_rule)

    card = cards[0]
    if card.split_rule is not None and card.split_rule != settings.split_rule:
        try:
            dataset = open_with_split_rule(card.split_rule)
        except InputError:
            pass  # a new source need not be valid under the model's rule; other errors are raised again below
        else:
            if _has_training_split(dataset, card):
                return dataset
    return _select_split_with_least_leakage(open_with_split_rule(settings.split_rule), card)


def get_default_split(dataset: Dataset, cards: Sequence["ModelCard"], fallback: str = "test") -> str:
    """Returns "all" if the source defines no split and no model was trained on any of its scans, else `fallback`."""

    def was_trained_on_source(card: "ModelCard") -> bool:
        records = dataset.with_intensity_rule(card.intensity_rule).get_split(ALL_SPLITS)
        return not set(card.trained_on).isdisjoint(record.fingerprint for record in records)

    if dataset.split_kind == "generated" and not any(was_trained_on_source(card) for card in cards):
        return ALL_SPLITS
    return fallback


def _find_classes_covering_source(settings: DataSettings) -> tuple[str, ...]:
    """Returns a class list under which every annotation is valid: `settings.classes`, or else those that are used."""
    if not settings.source:
        return CLASSES
    used_classes = open_source(settings.source, settings.people).read_used_classes()
    index_count = 1 + max((index for index in used_classes if isinstance(index, int)), default=-1)
    used_names = {normalize_name(name) for name in used_classes if isinstance(name, str)} - {""}
    if not index_count and used_names <= build_label_map(settings.classes).keys():
        return settings.classes
    index_names = [f"class {index}" for index in range(min(index_count, _MAX_UNNAMED_CLASSES))]
    return (*index_names, *sorted(used_names - {normalize_name(PERSON_NAME), *index_names}))


def _check_classes(cards: Sequence["ModelCard"], settings: DataSettings) -> None:
    """Raises `InputError` if a model's classes differ from those that `settings` evaluate."""
    if settings.single_class:
        return
    for card in cards:
        model_classes = DataSettings(classes=card.classes, single_class=card.single_class).detected_classes
        if model_classes == settings.detected_classes:
            continue
        if card.single_class:
            raise InputError(
                "the model was trained with data.single_class=True, so it predicts no classes, but the evaluation has "
                f"the classes {', '.join(settings.detected_classes)}. Evaluate it with single_class=True."
            )
        raise InputError(
            f"the model detects the classes {', '.join(model_classes)}, but the data has the classes "
            f"{', '.join(settings.detected_classes)}. Train a model on these classes, or rename them in the "
            "annotations. To ignore the classes, pass --single-class (single_class=True)."
        )


def _count_leaked_scans(dataset: Dataset, card: "ModelCard") -> int:
    """Returns how many val and test scans the model was trained on."""
    train_fingerprints = set(card.trained_on)
    records = [*dataset.splits["val"], *dataset.splits["test"]]
    return sum(record.fingerprint in train_fingerprints for record in records)


def _has_training_split(dataset: Dataset, card: "ModelCard") -> bool:
    """Returns True if the split is generated, and the model was trained on all of train and none of val and test."""
    train_fingerprints = {record.fingerprint for record in dataset.splits["train"]}
    return (
        dataset.split_kind == "generated"
        and bool(train_fingerprints)
        and train_fingerprints.issubset(card.trained_on)
        and not _count_leaked_scans(dataset, card)
    )


def _select_split_with_least_leakage(dataset: Dataset, card: "ModelCard") -> Dataset:
    """Returns `dataset`, unless the model was trained on some of its val or test scans and another rule leaks fewer.

    That happens if the card has no `split_rule`, or the source has changed since training.
    """
    if dataset.split_kind in ("papers", "lists"):  # these splits do not depend on the rule
        return dataset
    dataset_by_rule: dict[int, Dataset] = {dataset.settings.split_rule: dataset}

    def count_leaked_scans(split_rule: int) -> int:
        if split_rule not in dataset_by_rule:
            dataset_by_rule[split_rule] = open_dataset(dataset.settings.model_copy(update={"split_rule": split_rule}))
        return _count_leaked_scans(dataset_by_rule[split_rule], card)

    return dataset_by_rule[infer_split_rule(dataset.settings.split_rule, card.intensity_rule, count_leaked_scans)]
