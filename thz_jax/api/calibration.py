"""Recalibrates a model's alarm threshold on empty or annotated scans. `Model.calibrate` is the public entry point."""

import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.atomic import replace_file
from tfds_thz.logs import RESULT, get_logger
from tfds_thz.scans.images import compute_fingerprint
from thz_jax.detectors.interface import Variables
from thz_jax.evaluation.calibration_checks import (
    check_unsuitable_fraction,
    compute_drift_statistics,
    describe_drift,
    describe_outliers,
    format_truncated_list,
)
from thz_jax.inference.image_loading import read_scan
from thz_jax.inference.input_files import find_scan_files
from thz_jax.inference.model import Model, check_max_pfa
from thz_jax.inference.model_file import Mode, ModelCard, check_new_model_path, save_model

logger = get_logger(__name__)

_THRESHOLD_TITLES: dict[Mode, str] = {"accurate": "Threshold", "fast": "Threshold with --fast"}


def calibrate_model(
    model: Model,
    output_path: Path,
    empty_directory: Path | None,
    max_pfa: float | None,
    data_overrides: Mapping[str, Any],
    force: bool = False,
) -> None:
    """Writes a copy of `model` with a new threshold for each mode, and logs a summary.

    Args:
      model: the model to copy.
      output_path: a new .safetensors file.
      empty_directory: scans of people who carry no object, on which the false alarms are measured.
      max_pfa: the limit on the false alarm probability. None keeps the stored limit.
      data_overrides: fields of the config's `data` group. If `source` is set, the misses are measured on its scans.
      force: only warn if the scans show scanner drift, or if a few outlying scans raise the threshold.

    Raises:
      InputError: if an argument is invalid, or if the scans give no usable threshold. No file is written then.
    """
    has_source = bool(data_overrides.get("source"))
    _check_arguments(output_path, empty_directory, max_pfa, has_source)
    card = model.card if max_pfa is None else model.card.model_copy(update={"max_pfa": max_pfa})
    notes = []
    problems: list[str] = []

    empty_files: list[Path] = []
    if empty_directory:
        empty_files, duplicate_count = _find_distinct_scans(empty_directory, card)
        if duplicate_count:
            notes.append(f"Duplicate scans skipped: {duplicate_count}.")

    if has_source:
        card, source_note, problems = _calibrate_on_annotated_scans(model, card, data_overrides, not empty_files)
        notes.append(source_note)
    elif model.validation_failure_reason:
        raise InputError(
            f"{model.validation_failure_reason}. Calibration on empty scans cannot fix that; "
            "annotated scans (--source) may."
        )
    else:
        notes.append(
            "The misses are computed from the stored val scores, not measured on your scans. If your scanner has "
            "changed since training, pass annotated scans as --source."
        )

    if empty_files:
        card, unsuitable_files, empty_scan_problems = _calibrate_on_empty_scans(model, card, empty_files)
        problems += empty_scan_problems
        if unsuitable_files:
            notes.append(f"Unsuitable scans skipped: {format_truncated_list(unsuitable_files)}.")

    if problems and not force:
        raise InputError("\n".join([*problems, "No file was written. To write it anyway, pass --force (force=True)."]))
    _check_thresholds_usable(card)
    for problem in problems:
        logger.warning("Overridden by --force: %s", problem)
    summary_lines = [*_format_thresholds(model.card, card), *_format_caveats(card, model.mode), *notes]
    save_new_model(output_path, card, model.variables)
    logger.info("\n".join([*summary_lines, f"Wrote {output_path}"]), extra=RESULT)


def save_new_model(path: Path, card: ModelCard, variables: Variables) -> None:
    """Calls `save_model`, but raises `InputError` if `path` exists by the time that the file is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as directory:
        temporary_path = Path(directory) / path.name
        save_model(temporary_path, card, variables)
        try:
            # Exclusive creation reserves the name on every file system. A hard link is not supported by all.
            path.touch(exist_ok=False)
        except FileExistsError:
            raise InputError(
                f"{path} was created by another process meanwhile, and a model is never overwritten. "
                "Choose another name."
            ) from None
        replace_file(temporary_path, path)


def _check_arguments(output_path: Path, empty_directory: Path | None, max_pfa: float | None, has_source: bool) -> None:
    check_new_model_path(output_path)
    if not (empty_directory or has_source):
        raise InputError("calibrate() requires `empty`, `source`, or both")
    check_max_pfa(max_pfa)
    if empty_directory and not empty_directory.is_dir():
        raise InputError(f"`empty` must be a directory of scans, but {empty_directory} is not a directory")


def _find_distinct_scans(directory: Path, card: ModelCard) -> tuple[list[Path], int]:
    """Returns one file per distinct scan under `directory`, and the number of duplicates.

    It reads every file, so that unreadable scans and training scans are reported before inference starts.
    """
    files = find_scan_files([directory])
    errors = ErrorCollector()
    file_by_fingerprint: dict[str, Path] = {}
    for file in _show_progress(files, "reading", len(files)):
        with errors.collect_errors():
            fingerprint = compute_fingerprint(read_scan(file, card.intensity_rule).pixels)
            file_by_fingerprint.setdefault(fingerprint, file)
    training_fingerprints = file_by_fingerprint.keys() & set(card.trained_on)
    if training_files := sorted(file_by_fingerprint[fingerprint] for fingerprint in training_fingerprints):
        errors.add_error(
            f"the model was trained on {len(training_files)} of these scans. They score lower than unseen scans, so "
            f"the threshold would be too low. Remove them: {format_truncated_list(training_files)}"
        )
    errors.raise_if_errors(str(directory))
    return list(file_by_fingerprint.values()), len(files) - len(file_by_fingerprint)


def _calibrate_on_annotated_scans(
    model: Model, card: ModelCard, data_overrides: Mapping[str, Any], sets_threshold: bool
) -> tuple[ModelCard, str, list[str]]:
    """Measures the calibration on the source.

    Args:
      model: the model that is being calibrated.
      card: its card, with the new Pfa limit.
      data_overrides: as for `calibrate_model`.
      sets_threshold: whether the source's negative scans set the threshold, because there are no new empty scans.

    Returns:
      The updated card, a note that describes the measurement, and the problems that `force` overrides.
    """
    # Imported lazily, because this module imports TFDS.
    from thz_jax.evaluation.source_calibration import calibrate_on_source

    result = calibrate_on_source(model.name, card, model.variables, data_overrides, model.precision, model.scan_size_hw)
    problems = [describe_drift(result.card, result.measure_drift(model.preprocessor), "annotated scans")]
    if sets_threshold:
        problems.append(describe_outliers(model.card, result.card, {"accurate": result.get_negative_scores()}))
    scan_count = len(result.predictions.records)
    note = f"The misses were measured on {scan_count} annotated scans, which replace the model's val scans."
    return result.card, f"{note} {result.statistics_note}", [problem for problem in problems if problem]


def _calibrate_on_empty_scans(
    model: Model, card: ModelCard, files: Sequence[Path]
) -> tuple[ModelCard, list[Path], list[str]]:
    """Measures the false alarm scores on `files`.

    Returns:
      The updated card, the files that were skipped as unsuitable, and the problems that `force` overrides.
    """
    calibrations = {}
    scores_by_mode: dict[Mode, dict[str, float]] = {}
    drift_statistics: dict[str, np.ndarray] = {}
    cause_by_file: dict[Path, str] = {}
    for mode, calibration in card.calibration.items():
        mode_model = Model(
            card, model.variables, fast=mode == "fast", precision=model.precision, scan_size_hw=model.scan_size_hw
        )
        if mode_model.validation_failure_reason:
            raise InputError(f"{mode_model.validation_failure_reason}. No file was written.")
        top_scores = scores_by_mode[mode] = {}
        results = _show_progress(mode_model.judge(files), f"{mode} mode", len(files))
        for file, result in zip(files, results, strict=True):
            if result.cause or result.pixels is None:
                cause_by_file[file] = result.cause
                continue
            top_scores[str(file)] = float(result.scores.max(initial=-np.inf))
            if str(file) not in drift_statistics:
                drift_statistics[str(file)] = compute_drift_statistics(card, result.pixels, result.window_xyxy)
        first_cause = next(iter(cause_by_file.values()), "")
        check_unsuitable_fraction(len(cause_by_file), len(files), "empty scans", first_cause)
        calibrations[mode] = calibration.with_empty_scans(np.array(list(top_scores.values())))
    card = card.model_copy(update={"calibration": calibrations})
    problems = [
        describe_drift(card, drift_statistics, "empty scans"),
        describe_outliers(model.card, card, scores_by_mode),
    ]
    return card, list(cause_by_file), [problem for problem in problems if problem]


def _check_thresholds_usable(card: ModelCard) -> None:
    """Raises `InputError` if any mode has no negative scans, or a negligible recall at its threshold."""
    for calibration in card.calibration.values():
        if not calibration.clean_scans:
            raise InputError("every annotated scan contains an object, so Pfa cannot be measured; also pass --empty")
        if calibration.has_negligible_recall(card.max_pfa):
            raise InputError(
                f"with max_pfa={card.max_pfa:g} on these scans, the model's recall would be negligible "
                f"({calibration.count_detected_threats(card.max_pfa)} of {calibration.threat_scans} threats), so no "
                "file was written. Check that the empty scans contain no objects, or increase --max-pfa."
            )


def _format_thresholds(old_card: ModelCard, new_card: ModelCard) -> list[str]:
    """Formats the new and the previous threshold of each mode, both with their error rates on the new scans."""
    lines = []
    for mode, calibration in new_card.calibration.items():
        thresholds = {_THRESHOLD_TITLES[mode]: calibration.select_operating_point(new_card.max_pfa).threshold}
        if old_calibration := old_card.calibration.get(mode):
            thresholds["  Previous threshold"] = old_calibration.select_operating_point(old_card.max_pfa).threshold
        for title, threshold in thresholds.items():
            if rates := calibration.measure_rates(threshold):
                lines.append(f"{title}: {threshold:.3f}. {rates.format_counts()}")
    return lines


def _format_caveats(card: ModelCard, mode: Mode) -> list[str]:
    """Says whether the model was trained on the people in the scans, and if there are too few negative scans."""
    calibration = card.calibration.get(mode) or list(card.calibration.values())[-1]
    rates = calibration.select_operating_point(card.max_pfa).calibration_rates
    lines = [rates.format_caveats() if rates else "", calibration.format_sample_size_note(card.max_pfa)]
    return [line for line in lines if line]


def _show_progress[T](items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Wraps `items` in a progress bar, which is shown on a terminal if the logger is enabled for INFO."""
    disable = None if logger.isEnabledFor(logging.INFO) else True
    return tqdm(items, desc=description, total=total, leave=False, unit="scan", disable=disable)
