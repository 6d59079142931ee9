"""Defines the variants and ensembles of a sweep, and plans, trains and evaluates one run for each variant and seed."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from tfds_thz.errors import InputError
from tfds_thz.files.csv_io import read_csv
from tfds_thz.files.sources import compute_digest
from tfds_thz.logs import RESULT, get_logger
from thz_jax.config import resolve_settings
from thz_jax.data.dataset import Dataset
from thz_jax.data.leakage import check_train_overlap
from thz_jax.detectors.ensemble import EnsembleSettings
from thz_jax.experiments.model_selection import HELD_OUT, SOURCE_TEST, SelectionSet
from thz_jax.experiments.planning import ConfigSource, PlannedRun, RunPlanner, load_settings
from thz_jax.experiments.sweep_results import RunResult, SweepResult
from thz_jax.inference.ensemble import build_ensemble_settings, fuse_member_detections
from thz_jax.inference.model import load
from thz_jax.inference.model_file import read_model, resolve_model_path
from thz_jax.metrics.detections import Detections
from thz_jax.migrations.detector_settings import get_unhashed_detector_fields
from thz_jax.training.run_directory import RunDirectory, get_result_affecting_fields
from thz_jax.training.settings import Settings
from thz_jax.training.stage_one import compute_stage_one_hash, get_fields_without_hem, initialize_from_stage_one

logger = get_logger(__name__)

_MAX_DIRECTORY_NAME_LENGTH = 80
_FLAG_BY_FIXED_FIELD = {"seed": "--seeds", "eval.splits": "--test"}
"""The config fields that must be equal in all variants, and the flag that sets each."""


@dataclass(frozen=True)
class Variant:
    name: str
    directory_name: str
    settings: Settings


@dataclass(frozen=True)
class VariantEnsemble:
    """A row of the tables whose detections are fused from those of several variants."""

    name: str
    member_names: list[str]
    settings: EnsembleSettings


def build_variants(
    config: ConfigSource, specs: Sequence[Mapping[str, Any]], overrides: Mapping[str, Any], test: bool
) -> list[Variant]:
    """Returns a variant for each of `specs`.

    Args:
      config: the config of the variants that do not name another.
      specs: the config fields in which each variant differs, and optionally its "name" and its "config".
      overrides: config fields for all variants.
      test: whether the variants are also evaluated on the test split.

    Raises:
      InputError: a spec is invalid, or two variants have the same name or equivalent settings.
    """
    variants: list[Variant] = []
    for spec in specs:
        variant = _build_variant(config, spec, overrides, test)
        _check_variant_is_unique(variant, variants)
        variants.append(variant)
    return variants


def _build_variant(
    default_config: ConfigSource, spec: Mapping[str, Any], overrides: Mapping[str, Any], test: bool
) -> Variant:
    changes = {field: value for field, value in spec.items() if field != "name"}
    for field in changes:
        if field in _FLAG_BY_FIXED_FIELD:
            raise InputError(f"{field} cannot differ between variants. Use {_FLAG_BY_FIXED_FIELD[field]} instead.")

    config = changes.get("config", default_config)
    field_changes = {field: value for field, value in changes.items() if field != "config"}
    settings = load_settings(config, {**overrides, **field_changes})
    includes_test = test or ("eval.splits" in overrides and "test" in settings.eval.splits)
    settings = settings.with_overrides(eval={"splits": ("val", "test") if includes_test else ("val",)})

    if "config" in changes and isinstance(config, ConfigDict):  # it has no name, so a digest of it is used
        config_settings = resolve_settings(config)
        unhashed_fields = {"model": get_unhashed_detector_fields(config_settings.model.model_dump())}
        changes["config"] = compute_digest(config_settings.model_dump_json(exclude=unhashed_fields))[:8]
    assignments = {field: _format_assignment(field, value) for field, value in changes.items()}

    name_parts = dict(assignments)
    if not isinstance(config, ConfigDict) and ("config" in changes or not changes):
        name_parts["config"] = Path(config).stem
    name = str(spec.get("name") or " ".join(name_parts.values()) or "as given")
    if not name.isprintable():
        raise InputError(f"a variant's name must be a single line of printable text, got {name!r}")
    return Variant(name=name, directory_name=_make_directory_name(assignments.values()), settings=settings)


def _format_assignment(field: str, value: object) -> str:
    """Returns FIELD=VALUE in command-line syntax."""
    text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    return f"{field}={text}"


def _make_directory_name(assignments: Iterable[str]) -> str:
    """Returns a name that depends only on a variant's changes, so variants can be added, renamed and reordered.

    Existing sweeps resume by this name, so its format must not change.
    """
    raw_name = "+".join(sorted(assignments)).replace("=", "-")
    safe_name = re.sub(r"[^A-Za-z0-9_.+-]", "_", raw_name)[:_MAX_DIRECTORY_NAME_LENGTH]
    if safe_name != raw_name:
        return f"{safe_name}_{compute_digest(raw_name)[:6]}"
    return safe_name or "base"


def _get_distinguishing_fields(settings: Settings) -> dict[str, Any]:
    """Returns the fields that affect the results, without the seed and with the data's paths."""
    return get_result_affecting_fields(settings) | {"seed": None, "data": (settings.data.source, settings.data.people)}


def _check_variant_is_unique(variant: Variant, previous_variants: Sequence[Variant]) -> None:
    for other in previous_variants:
        if _get_distinguishing_fields(other.settings) == _get_distinguishing_fields(variant.settings):
            raise InputError(f"the variant {variant.name} has the same training settings as {other.name}. Remove it.")
        if other.name == variant.name:
            raise InputError(f"two variants are named {variant.name}. Give each a unique name=NAME.")


def build_ensembles(specs: Sequence[Mapping[str, Any]], variants: Sequence[Variant]) -> list[VariantEnsemble]:
    """Returns an ensemble for each of `specs`, which have the format of `run_sweep`'s `committees`."""
    ensembles = []
    used_names = {variant.name for variant in variants}
    for spec in specs:
        member_numbers = list(spec.get("members", ()))
        if len(member_numbers) < 2 or not set(member_numbers) <= set(range(1, len(variants) + 1)):
            raise InputError(
                f"a committee's members must be two or more variant numbers from 1 to {len(variants)}, "
                f"got {member_numbers}"
            )
        members = [variants[number - 1] for number in member_numbers]
        options = {field: value for field, value in spec.items() if field not in ("members", "name")}
        assignments = [_format_assignment(field, value) for field, value in options.items()]
        default_name = " ".join(["committee", "+".join(map(str, member_numbers)), *assignments])
        name = str(spec.get("name") or default_name)
        if name in used_names or not name.isprintable():
            raise InputError(f"a committee's name must be unique and a single line of printable text, got {name!r}")
        used_names.add(name)
        settings = build_ensemble_settings([member.settings.model for member in members], **options)
        ensembles.append(VariantEnsemble(name, member_names=[member.name for member in members], settings=settings))
    return ensembles


class Sweep:
    """The runs of all variants and seeds. The constructor validates every run, so errors surface before training.

    Attributes:
      runs: the runs of each variant in the order of the seeds, by variant name.
      selection_set: the scans on which the variants are compared.
      test_set: the source's test split, or None if it is not evaluated.
    """

    selection_set: SelectionSet
    test_set: SelectionSet | None

    def __init__(self, variants: Sequence[Variant], seeds: Sequence[int], workdir: Path) -> None:
        self.workdir = workdir
        self.runs: dict[str, list[PlannedRun]] = {variant.name: [] for variant in variants}
        planner = RunPlanner()
        get_selection_set = functools.cache(lambda data: SelectionSet.from_dataset(planner.open_dataset(data)))
        get_test_set = functools.cache(lambda data: SelectionSet.from_source_test_split(planner.open_dataset(data)))

        for variant in variants:
            for seed in seeds:
                run = self._plan_run(planner, variant, seed)
                selection_set = get_selection_set(run.settings.data)
                test_set = get_test_set(run.settings.data) if "test" in variant.settings.eval.splits else None
                is_first_run = not any(self.runs.values())
                if is_first_run:
                    self.selection_set = selection_set
                    self.test_set = test_set
                elif _get_ground_truth(selection_set) != _get_ground_truth(self.selection_set):
                    raise InputError(
                        f"{variant.name} would be evaluated on different scans or classes than {variants[0].name}, so "
                        "they cannot be compared. Set data fields for all variants, with --config.data.FIELD=VALUE."
                    )
                extra_eval_sets = _get_extra_eval_sets(selection_set, test_set)
                self.runs[variant.name].append(dataclasses.replace(run, extra_eval_sets=extra_eval_sets))
            _check_no_subject_leakage(self.runs[variant.name][0])

    def _plan_run(self, planner: RunPlanner, variant: Variant, seed: int) -> PlannedRun:
        settings = variant.settings.model_copy(update={"seed": seed})
        if settings.data.holdout_subjects:  # the run's own test split would be the held-out subjects
            settings = settings.with_overrides(eval={"splits": ("val",)})
        path = self.workdir / variant.directory_name / f"seed_{seed}"
        return planner.plan_run(f"{variant.name}, seed {seed}", settings, path)

    def train_variants(self, names: Collection[str], gallery: bool) -> None:
        """Completes the runs of the variants in `names`, seed by seed, so an interrupted sweep has complete seeds."""
        for seed_runs in zip(*self.runs.values(), strict=True):
            for name, run in zip(self.runs, seed_runs, strict=True):
                if name in names and not run.is_finished:
                    self._share_stage_one(run, seed_runs)
                    run.finish(gallery, log_report=False)

    def _share_stage_one(self, run: PlannedRun, seed_runs: Sequence[PlannedRun]) -> None:
        """Initializes `run` from a shared stage one, if another of `seed_runs` has the same one and either mines."""
        stage_one_hash = compute_stage_one_hash(run.settings, run.dataset)
        fields_without_hem = get_fields_without_hem(run.settings)
        hem_variants = [other for other in seed_runs if get_fields_without_hem(other.settings) == fields_without_hem]
        sharing_runs = [
            other for other in hem_variants if compute_stage_one_hash(other.settings, other.dataset) == stage_one_hash
        ]
        mining_settings = [other.settings for other in sharing_runs if other.settings.hem.mode != "off"]
        if mining_settings and len(sharing_runs) > 1:
            shared_path = self.workdir / "stage_one" / f"{stage_one_hash}_{run.path.name}"
            logger.info(f"\n{run.title} starts from the shared stage one in {shared_path}", extra=RESULT)
            initialize_from_stage_one(run.path, run.settings, shared_path, mining_settings[0], run.dataset)
        elif any(other.dataset is run.dataset and other not in sharing_runs for other in hem_variants):
            logger.info(
                f"\n{run.title} trains its own stage one, because its cosine schedule has a different length.",
                extra=RESULT,
            )

    def evaluate_variants(
        self, eval_set: SelectionSet, ensembles: Sequence[VariantEnsemble], fast: bool
    ) -> SweepResult:
        """Returns the metrics of all variants and `ensembles` on `eval_set`. With `fast`, no model uses TTA."""

        @functools.cache
        def get_detections(run: PlannedRun, without_tta: bool) -> list[Detections]:
            if without_tta and run.settings.model.has_fast_mode:  # the stored detections were made with TTA
                return eval_set.predict_detections(load(run.path, fast=True, precision=run.settings.train.precision))
            return eval_set.read_detections(run.path)

        def evaluate_detections(runs: Sequence[PlannedRun], detections: Sequence[Detections]) -> RunResult:
            return RunResult(
                seed=runs[0].settings.seed,
                directories=[run.path.relative_to(self.workdir).as_posix() for run in runs],
                step_count=sum(int(read_csv(run.path / "history.csv")[-1]["step"]) for run in runs),
                metrics=eval_set.compute_metrics(detections),
            )

        results = {
            name: [evaluate_detections([run], get_detections(run, fast)) for run in runs]
            for name, runs in self.runs.items()
        }
        for ensemble in ensembles:
            results[ensemble.name] = []
            for member_runs in zip(*(self.runs[name] for name in ensemble.member_names), strict=True):
                member_detections = [get_detections(run, fast or ensemble.settings.one_pass) for run in member_runs]
                fused_detections = fuse_member_detections(ensemble.settings, member_detections)
                results[ensemble.name].append(evaluate_detections(member_runs, fused_detections))
        return SweepResult(results)


def _get_ground_truth(eval_set: SelectionSet) -> object:
    """Returns the classes and annotations of `eval_set` as a value that supports `==`."""
    annotations = [(record.id, record.boxes_xyxy.tolist(), record.labels.tolist()) for record in eval_set.records]
    return eval_set.dataset.classes, annotations


def _get_extra_eval_sets(selection_set: SelectionSet, test_set: SelectionSet | None) -> dict[str, Dataset]:
    """Returns the subsets that are not splits of a run's dataset, as `PlannedRun.extra_eval_sets`."""
    eval_sets = {}
    if HELD_OUT in selection_set.subsets:
        eval_sets[HELD_OUT] = selection_set.make_subset_dataset(HELD_OUT)
    if test_set and SOURCE_TEST in test_set.subsets:
        eval_sets[SOURCE_TEST] = test_set.make_subset_dataset(SOURCE_TEST)
    return eval_sets


def _check_no_subject_leakage(run: PlannedRun) -> None:
    """Raises InputError if `train.init_from` or `train.teacher` was trained on the held-out scans.

    Evaluation checks this too, but only after the run has trained.
    """
    if not run.extra_eval_sets or run.is_finished:
        return
    run_directory = RunDirectory(run.path)
    resumes_with_copy = run_directory.latest.has_checkpoint and run_directory.teacher_file.exists()
    teacher = run_directory.teacher_file if resumes_with_copy else run.settings.train.teacher
    for model_source in (run.settings.train.init_from, teacher):
        if model_source:
            card, _ = read_model(resolve_model_path(model_source))
            check_train_overlap(card.trained_on, run.extra_eval_sets[HELD_OUT].get_split("test"), "held-out")
