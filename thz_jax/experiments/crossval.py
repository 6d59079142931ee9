"""Cross-validation by subject or by screening: plans the folds' runs, and pools the out-of-fold predictions."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tfds_thz.errors import InputError
from tfds_thz.logs import get_logger
from tfds_thz.records import ScanRecord
from thz_jax.data.folds import assign_screenings_to_folds, group_by_screening
from thz_jax.evaluation.evaluator import replace_nan_with_none, serialize_caught_counts, serialize_estimates
from thz_jax.evaluation.predictions import Predictions, load_predictions
from thz_jax.experiments.planning import PlannedRun, RunPlanner
from thz_jax.metrics.aggregate import HEADLINE_METRICS, Metrics, compute_metrics
from thz_jax.metrics.bootstrap import Estimate, average_estimates, bootstrap_subjects_and_seeds
from thz_jax.metrics.detections import Detections
from thz_jax.metrics.image_level import Outcomes, get_pfa_scan_kind
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.metrics.person_level import anonymize_subjects, count_caught_by_item_and_region
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.settings import Settings

logger = get_logger(__name__)

FORMAT_VERSION = 2
POOLED_METRICS = (*HEADLINE_METRICS, "pd_at_2pct_pfa", "pd", "pfa", "caught", "stopped")
"""The last four use each fold's own operating point."""


def can_group_by_subject(records: Sequence[ScanRecord]) -> bool:
    """Returns True if `records` identify at least two subjects. Otherwise the folds consist of screenings."""
    return len(anonymize_subjects(records)) >= 2


def format_screening_bias_note(records: Sequence[ScanRecord]) -> str:
    """Returns the sentences that state what a cross-validation of `records` by screening overstates."""
    note = (
        "The dataset identifies fewer than two subjects, so the folds consist of screenings, and a model may be "
        "evaluated on people that it was trained on. For unseen people, this overstates AP, Pd and the carriers "
        "caught, understates the false alarms, and gives intervals that are too narrow."
    )
    if unpaired_count := sum(not record.name.session for record in records):
        note += f" The screening of {unpaired_count} scans is unknown, so their other views may be trained on too."
    return f"{note} To evaluate on unseen people, list each scan's person in a people.csv (data.people)."


def assign_subjects_to_folds(records: Sequence[ScanRecord], fold_count: int) -> list[tuple[str, ...]]:
    """Returns the subjects of each fold, assigned round-robin in the order of their names."""
    subjects = list(anonymize_subjects(records))
    if not 2 <= fold_count <= len(subjects):
        raise InputError(f"--folds must be from 2 to {len(subjects)}, the number of subjects, got {fold_count}")
    return [tuple(subjects[index::fold_count]) for index in range(fold_count)]


def plan_folds(
    settings: Settings, workdir: Path, fold_count: int, seeds: Sequence[int], only_fold: int | None = None
) -> list[PlannedRun]:
    """Returns a validated run for each fold and seed, ordered by fold.

    Args:
      settings: the settings of all runs, without held-out subjects.
      workdir: the parent of the run directories, which are named seed_N/fold_K.
      fold_count: the number of folds.
      seeds: the seeds with which each fold is trained.
      only_fold: if set, the 1-based number of the only fold to plan.
    """
    if settings.data.holdout_subjects:
        raise InputError(
            "data.holdout_subjects must be empty, because each fold holds out its own subjects, "
            f"got {','.join(settings.data.holdout_subjects)}"
        )
    # New folds must use the same split and intensity rules as those that have already started.
    if stored_config := min(workdir.glob("seed_*/fold_*/config.json"), default=None):
        settings = RunDirectory(stored_config.parent).inherit_settings(settings, is_finished=True)

    planner = RunPlanner()
    full_dataset = planner.open_dataset(settings.with_overrides(data={"max_scans": 0, "holdout_fold": None}).data)
    all_records = [record for records in full_dataset.splits.values() for record in records]
    holdouts: list[dict[str, Any]]
    if can_group_by_subject(all_records):
        subjects_by_fold = assign_subjects_to_folds(all_records, fold_count)
        holdouts = [{"holdout_subjects": subjects} for subjects in subjects_by_fold]
    else:
        assign_screenings_to_folds(all_records, fold_count)  # validates `fold_count`
        holdouts = [{"holdout_fold": (fold, fold_count)} for fold in range(1, fold_count + 1)]
        logger.warning("Note: %s", format_screening_bias_note(all_records))
    runs = []
    for fold, holdout in enumerate(holdouts, start=1):
        if only_fold not in (None, fold):
            continue
        fold_data = {"holdout_fold": None, **holdout}  # `settings` may be the stored config of a fold
        fold_settings = settings.with_overrides(data=fold_data, eval={"splits": ("val", "test")})
        for seed in seeds:
            run = planner.plan_run(
                title=f"Fold {fold}, seed {seed}",
                settings=fold_settings.model_copy(update={"seed": seed}),
                path=workdir / f"seed_{seed}" / f"fold_{fold}",
            )
            for split, records in run.dataset.splits.items():
                if not records:
                    raise InputError(
                        f"holding out fold {fold} leaves the {split} split empty. Pass more than {fold_count} --folds."
                    )
            runs.append(run)
    return runs


@dataclass(frozen=True)
class FoldResult:
    """One model's predictions on its held-out scans, and the operating point calibrated on its val split."""

    predictions: Predictions
    operating_point: OperatingPoint

    @classmethod
    def from_run(cls, run: PlannedRun) -> Self:
        """Reads the stored detections of a finished run."""
        predictions = load_predictions(
            run.get_detections_path("test"), run.dataset, "test", run.get_detections_path("val")
        )
        return cls(predictions, predictions.calibration.select_operating_point(run.settings.eval.max_pfa))


@dataclass(frozen=True)
class PooledFolds:
    """The out-of-fold predictions of one seed, concatenated and evaluated as one set."""

    records: list[ScanRecord]
    detections: list[Detections]
    metrics: Metrics
    thresholds: np.ndarray
    """[num_scans], the threshold of each scan's fold."""

    @classmethod
    def from_folds(cls, folds: Sequence[FoldResult], classes: Sequence[str]) -> Self:
        records: list[ScanRecord] = []
        detections: list[Detections] = []
        screenings: list[list[int]] = []
        thresholds: list[float] = []
        for fold in folds:
            offset = len(records)
            screenings += [[offset + index for index in scan_indices] for scan_indices in fold.predictions.screenings]
            records += fold.predictions.records
            detections += fold.predictions.detections
            thresholds += [fold.operating_point.threshold] * len(fold.predictions.records)
        metrics = compute_metrics(records, detections, classes, screenings)
        return cls(records=records, detections=detections, metrics=metrics, thresholds=np.array(thresholds))

    @functools.cached_property
    def scan_margins(self) -> Outcomes:
        """Scan-level outcomes with scores relative to their fold's threshold, so that all folds alarm from 0."""
        return self.metrics.empty_scan_outcomes.subtract_thresholds(self.thresholds)

    @functools.cached_property
    def person_margins(self) -> Outcomes:
        """The person-level counterpart of `scan_margins`."""
        return self.metrics.person_outcomes.subtract_thresholds(self.thresholds)

    @functools.cached_property
    def values(self) -> dict[str, float]:
        """The point estimate of each of `POOLED_METRICS`."""
        statistics = self.compute_statistics(np.ones((1, len(self.records)), int))
        return {name: float(statistics[name][0]) for name in POOLED_METRICS}

    def compute_statistics(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each metric, of shape [num_resamples], for the scan weights [num_resamples, num_scans]."""
        scan_rates = self.scan_margins.compute_rates(0, weights)
        person_rates = self.person_margins.compute_rates(0, weights)
        rates = {"pd": scan_rates.pd, "pfa": scan_rates.pfa, "caught": person_rates.pd, "stopped": person_rates.pfa}
        return self.metrics.compute_statistics(weights) | rates

    def estimate_subset_rates(self, scan_indices: Sequence[int]) -> dict[str, Estimate]:
        """Returns "pd", "pfa", "caught" and "stopped" on the scans at `scan_indices`."""
        groups = [[index] for index in scan_indices]
        scan_rates = self.scan_margins.merge_groups(groups).estimate_rates(0)
        person_rates = self.person_margins.merge_groups(groups).estimate_rates(0)
        return {
            "pd": scan_rates["pd"],
            "pfa": scan_rates["pfa"],
            "caught": person_rates["pd"],
            "stopped": person_rates["pfa"],
        }

    def widen_interval(self, name: str, estimate: Estimate) -> Estimate:
        """Widens the interval of the metric `name` to at least the binomial one, which never has zero width."""
        trial_counts = {
            "pfa": self.scan_margins.trial_counts["pfa"],
            "caught": self.person_margins.trial_counts["pd"],
            "stopped": self.person_margins.trial_counts["pfa"],
        }
        if name in trial_counts:
            return estimate.widen_to_binomial_interval(trial_counts[name])
        return self.metrics.widen_interval(name, estimate)


class CrossValidationResult:
    """The metrics of a cross-validation, with intervals from a bootstrap over seeds, and subjects or screenings.

    Attributes:
      folds_by_seed: the result of each fold. All seeds have the same scans in the same folds.
      pooled_by_seed: the pooled folds of each seed.
      first_seed: the pooled folds of the first seed, whose records are those of every seed.
      pseudonyms: "person N" by subject.
      grouped_by: what the folds consist of, "subject" or "screening".
      group_count: the number of those subjects or screenings.
      bias_note: what a cross-validation by screening overstates. Empty if it is by subject.
      metrics: the pooled estimate of each of `POOLED_METRICS`.
      class_ap: the pooled AP by class.
      caught_counts: the carriers caught by item and body region, for the first seed only.
    """

    def __init__(self, folds_by_seed: Mapping[int, Sequence[FoldResult]], classes: tuple[str, ...]) -> None:
        self.folds_by_seed = folds_by_seed
        self.classes = classes
        self.pooled_by_seed = {seed: PooledFolds.from_folds(folds, classes) for seed, folds in folds_by_seed.items()}
        self.first_seed = next(iter(self.pooled_by_seed.values()))
        records = self.first_seed.records
        self.pseudonyms = anonymize_subjects(records)
        if can_group_by_subject(records):
            self.grouped_by = "subject"
            self.bias_note = ""
            groups = [[record for record in records if record.name.subject == subject] for subject in self.pseudonyms]
        else:
            self.grouped_by = "screening"
            self.bias_note = format_screening_bias_note(records)
            groups = group_by_screening(records)
        self.group_count = len(groups)
        group_index_by_id = {record.id: index for index, group in enumerate(groups) for record in group}
        group_indices = np.array([group_index_by_id[record.id] for record in records])

        statistics_fns = [pooled.compute_statistics for pooled in self.pooled_by_seed.values()]
        estimates = bootstrap_subjects_and_seeds(statistics_fns, group_indices)
        self.metrics = {name: self.first_seed.widen_interval(name, estimates[name]) for name in POOLED_METRICS}
        self.class_ap = {
            name: self.first_seed.widen_interval(f"ap/{name}", estimates[f"ap/{name}"]) for name in classes
        }
        self.caught_counts = count_caught_by_item_and_region(
            records, self.first_seed.metrics.person_outcomes, self.first_seed.thresholds
        )

    @property
    def first_seed_folds(self) -> Sequence[FoldResult]:
        return next(iter(self.folds_by_seed.values()))

    @functools.cached_property
    def fold_rows(self) -> list[dict[str, Any]]:
        """The subjects, threshold and metrics of each seed and fold, as in "folds" of metrics.json."""
        return [
            {
                "seed": seed,
                "fold": fold_number,
                "people": [self.pseudonyms[subject] for subject in anonymize_subjects(fold.predictions.records)],
                "scans": len(fold.predictions.records),
                "threshold": fold.operating_point.threshold,
                **PooledFolds.from_folds([fold], self.classes).values,
            }
            for seed, folds in self.folds_by_seed.items()
            for fold_number, fold in enumerate(folds, start=1)
        ]

    @functools.cached_property
    def mean_of_folds(self) -> dict[str, float]:
        """Each metric's mean over the folds. Unlike a pooled AP, it is unaffected by score offsets between folds."""
        means = {}
        for name in POOLED_METRICS:
            values = [row[name] for row in self.fold_rows if not np.isnan(row[name])]
            means[name] = float(np.mean(values)) if values else np.nan
        return means

    @functools.cached_property
    def metrics_by_subject(self) -> dict[str, dict[str, Estimate]]:
        """The rates "pd", "pfa", "caught" and "stopped", averaged over the seeds, by pseudonym."""
        metrics = {}
        records = self.first_seed.records
        for subject, pseudonym in self.pseudonyms.items():
            scan_indices = [index for index, record in enumerate(records) if record.name.subject == subject]
            seed_rates = [pooled.estimate_subset_rates(scan_indices) for pooled in self.pooled_by_seed.values()]
            metrics[pseudonym] = {
                name: average_estimates([rates[name] for rates in seed_rates]) for name in seed_rates[0]
            }
        return metrics

    @property
    def sample_size_note(self) -> str:
        """A caveat about the fold whose threshold was calibrated on the fewest val scans, or "" if it had enough."""
        fold = min(self.first_seed_folds, key=lambda fold: fold.predictions.calibration.clean_scans)
        if fold.operating_point.max_pfa is None:
            return f"One fold has no clean val scan, so its alarms are detections with {fold.operating_point}."
        return fold.predictions.calibration.format_sample_size_note(fold.operating_point.max_pfa)

    def to_json(self) -> dict[str, Any]:
        """Returns the content of metrics.json."""
        person_counts = self.first_seed.metrics.person_outcomes.trial_counts
        class_ap = {name: estimate.value for name, estimate in self.class_ap.items()}
        return replace_nan_with_none(
            {
                "format_version": FORMAT_VERSION,
                "grouped_by": self.grouped_by,
                "bias_note": self.bias_note or None,
                "people": len(self.pseudonyms),
                "scans": len(self.first_seed.records),
                "objects": self.first_seed.metrics.object_count,
                "note": self.sample_size_note or None,
                "pfa_counts": get_pfa_scan_kind(self.first_seed.records),
                "carriers": {
                    "carriers": person_counts["pd"],
                    "empty_people": person_counts["pfa"],
                    **serialize_caught_counts(self.caught_counts),
                },
                "pooled": serialize_estimates(self.metrics) | {"ap": class_ap},
                "mean_of_folds": self.mean_of_folds,
                "seeds": [{"seed": seed, **pooled.values} for seed, pooled in self.pooled_by_seed.items()],
                "folds": self.fold_rows,
                "by_person": {name: serialize_estimates(rates) for name, rates in self.metrics_by_subject.items()},
            }
        )
