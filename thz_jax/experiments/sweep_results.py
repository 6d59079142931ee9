"""The statistics and the report of a sweep: each variant's mean over the seeds, and its difference from the first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats

from tfds_thz.files.atomic import format_json
from tfds_thz.files.output import OutputDirectory
from thz_jax.evaluation.evaluator import replace_nan_with_none
from thz_jax.experiments.model_selection import HELD_OUT
from thz_jax.metrics import binomial
from thz_jax.metrics.aggregate import HEADLINE_METRICS, Metrics
from thz_jax.metrics.bootstrap import Estimate, compute_percentile_interval
from thz_jax.report.glossary import AP_DEFINITIONS, METRIC_TITLES, make_delta_title
from thz_jax.report.page import Difference, Page, Section, Table, format_cell, make_class_cells
from thz_jax.report.results import METRICS_FILE, REPORT_FILE
from thz_jax.report.table_formats import format_latex, format_markdown

FORMAT_VERSION = 1


class MeanStd(NamedTuple):
    """The mean and the sample standard deviation of a metric over the seeds."""

    mean: float
    std: float
    """NaN for a single seed."""

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        std = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
        return cls(mean=float(np.mean(values)), std=std)

    def __str__(self) -> str:
        return " ± ".join(format_cell(value) for value in self if not math.isnan(value))


def compute_paired_difference(estimates: Sequence[Estimate], baseline_estimates: Sequence[Estimate]) -> Estimate:
    """Returns the mean difference of a metric between two variants, paired by seed.

    The interval adds two half-widths in quadrature: that of the bootstrap over scans, and that of Student's t over
    the seeds' differences. A bootstrap over as few as three seeds would give far too narrow an interval.

    Args:
      estimates: the metric of one variant for each seed.
      baseline_estimates: the metric of the baseline for the same seeds, on the same resampled scans.

    Returns:
      An estimate whose `interval` covers scans and seeds, and whose `resampled` covers only the scans.
    """
    differences = [estimate - baseline for estimate, baseline in zip(estimates, baseline_estimates, strict=True)]
    seed_count = len(differences)
    mean, std = MeanStd.from_values([difference.value for difference in differences])
    seed_margin = 0.0
    if seed_count > 1:
        seed_margin = stats.t.ppf((1 + binomial.CONFIDENCE) / 2, seed_count - 1) * std / math.sqrt(seed_count)

    resampled = np.mean([difference.resampled for difference in differences], axis=0)
    bootstrap_low, bootstrap_high = compute_percentile_interval(resampled)
    lower_margin = math.hypot(max(mean - bootstrap_low, 0), seed_margin)
    upper_margin = math.hypot(max(bootstrap_high - mean, 0), seed_margin)
    return Estimate(value=mean, resampled=resampled, bounds=(mean - lower_margin, mean + upper_margin))


class RunResult(NamedTuple):
    """The result of one variant or ensemble for one seed."""

    seed: int
    directories: list[str]
    """The run directory relative to the sweep's, or that of each member of an ensemble."""
    step_count: int
    """The number of training steps, summed over the members of an ensemble."""
    metrics: Metrics


@dataclass(frozen=True)
class SweepResult:
    """The results of all variants on one set of scans. The first variant is the baseline."""

    runs: dict[str, list[RunResult]]
    """By variant name. All variants have the same seeds, in the same order."""

    @property
    def baseline(self) -> str:
        return next(iter(self.runs))

    @property
    def challengers(self) -> list[str]:
        return list(self.runs)[1:]

    @property
    def seed_count(self) -> int:
        return len(self.runs[self.baseline])

    @property
    def first_run_metrics(self) -> Metrics:
        """The source of what all runs have in common: the scans, the objects, and which metrics are defined."""
        return self.runs[self.baseline][0].metrics

    @property
    def scan_count(self) -> int:
        return len(self.first_run_metrics.merged_detections)

    @property
    def metric_names(self) -> list[str]:
        """The headline metrics that are defined on these scans."""
        return [name for name in HEADLINE_METRICS if not math.isnan(self.first_run_metrics.estimates[name].value)]

    def _get_estimates(self, variant: str, metric: str) -> list[Estimate]:
        return [run.metrics.estimates[metric] for run in self.runs[variant]]

    def compute_mean_std(self, variant: str, metric: str) -> MeanStd:
        return MeanStd.from_values([estimate.value for estimate in self._get_estimates(variant, metric)])

    def compute_mean_class_ap(self, variant: str, class_name: str) -> float:
        return float(np.mean([run.metrics.class_ap[class_name].value for run in self.runs[variant]]))

    def compute_difference(self, variant: str, metric: str) -> Estimate:
        """Returns `metric` of `variant` minus that of the baseline."""
        return compute_paired_difference(
            self._get_estimates(variant, metric), self._get_estimates(self.baseline, metric)
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "scans": self.scan_count,
            "objects": self.first_run_metrics.object_count,
            "variants": [self._serialize_variant(variant) for variant in self.runs],
        }

    def _serialize_variant(self, variant: str) -> dict[str, Any]:
        fields: dict[str, Any] = {"name": variant}
        for metric in self.metric_names:
            mean, std = self.compute_mean_std(variant, metric)
            fields[metric] = {"mean": mean, "sd": std}
            if variant != self.baseline:
                difference = self.compute_difference(variant, metric)
                fields[metric] |= {"difference": difference.value, "difference_ci95": list(difference.interval)}
        fields["runs"] = [
            {
                "seed": run.seed,
                "folder": " ".join(run.directories),
                "steps": run.step_count,
                **{metric: run.metrics.estimates[metric].value for metric in self.metric_names},
            }
            for run in self.runs[variant]
        ]
        return fields


class _MeanStdTable(Table):
    def to_csv(self) -> str:
        """Returns CSV in which a column NAME of `MeanStd` cells becomes the columns "NAME" and "NAME SD"."""
        header = []
        for name, cell in zip(self.header, self.rows[0], strict=True):
            header += [name, f"{name} SD"] if isinstance(cell, MeanStd) else [name]
        rows = [
            [value for cell in row for value in (cell if isinstance(cell, MeanStd) else [cell])] for row in self.rows
        ]
        return Table(self.name, header, rows).to_csv()


def save_sweep_report(
    output: OutputDirectory,
    result: SweepResult,
    subset_names: Sequence[str],
    test_result: SweepResult | None = None,
    fast: bool = False,
) -> tuple[dict[str, Any], str]:
    """Writes metrics.json, report.html, and each table as CSV, Markdown and LaTeX. None of them shows a scan.

    Args:
      output: the sweep's directory.
      result: the results on the selection set.
      subset_names: the subsets of the selection set.
      test_result: the results on the test split, if it was evaluated.
      fast: whether all models ran without test-time augmentation.

    Returns:
      The content of metrics.json, and a summary for the terminal.
    """
    selection_title = " and ".join("held-out subjects" if name == HELD_OUT else name for name in subset_names)
    main_sections = [_build_main_section(result, selection_title, table_prefix="")]
    sections = [main_sections[0], _build_detail_section(result, selection_title, table_prefix="")]
    if test_result:
        main_sections.append(_build_main_section(test_result, "test", table_prefix="test_"))
        sections += [main_sections[1], _build_detail_section(test_result, "test", table_prefix="test_")]
    sections.append(Section("Definitions", [AP_DEFINITIONS]))
    verdicts = [_describe_map_difference(result, variant) for variant in result.challengers]
    page = Page(
        f"Sweep of {result.baseline}", _describe_statistics(result.seed_count, fast), sections, summary=verdicts
    )

    for table in page.tables:
        output.write(f"tables/{table.name}.md", format_markdown(table))
        output.write(f"tables/{table.name}.tex", format_latex(table))
    report_path = page.save(output, REPORT_FILE)
    metrics = replace_nan_with_none(
        {
            "format_version": FORMAT_VERSION,
            "scored": list(subset_names),
            **result.to_json(),
            "fast": fast,
            "verdicts": verdicts,
            "test": test_result.to_json() if test_result else None,
        }
    )
    output.write(METRICS_FILE, format_json(metrics))

    blocks = [f"\n{page.description}"]
    for section in main_sections:
        blocks += [section.title, *(table.to_text() for table in section.tables)]
    blocks.append("\n".join([*verdicts, f"Report: {report_path}"]))
    return metrics, "\n\n".join(blocks)


def _describe_statistics(seed_count: int, fast: bool) -> str:
    if seed_count > 1:
        text = (
            f"Metrics are in percent, as the mean ± standard deviation over {seed_count} seeds. The 95% confidence "
            "intervals cover the variance over scans and over seeds."
        )
    else:
        text = (
            "Metrics are in percent. With one seed, the 95% confidence intervals cover only the variance over scans, "
            "not that over seeds."
        )
    if fast:
        text += " All models ran without test-time augmentation."
    return text


def _build_main_section(result: SweepResult, scans_title: str, table_prefix: str) -> Section:
    """Returns the section with each variant's mean metrics and its differences from the baseline."""
    metrics = result.metric_names
    mean_rows = []
    for variant, runs in result.runs.items():
        mean_step_count = round(sum(run.step_count for run in runs) / len(runs))
        mean_rows.append([variant, mean_step_count, *(result.compute_mean_std(variant, metric) for metric in metrics)])
    header = ["variant", "steps", *(METRIC_TITLES[metric] for metric in metrics)]
    tables: list[Table] = [_MeanStdTable(f"{table_prefix}variants", header, mean_rows)]

    if result.challengers:
        difference_rows = []
        for variant in result.challengers:
            differences = [result.compute_difference(variant, metric) for metric in metrics]
            cells = [Difference(estimate.value, estimate.resampled, estimate.bounds) for estimate in differences]
            difference_rows.append([variant, *cells])
        header = ["variant", *(make_delta_title(metric) for metric in metrics)]
        caption = f"Difference from {result.baseline}, paired by seed"
        tables.append(Table(f"{table_prefix}differences", header, difference_rows, caption))

    title = f"On {scans_title}: {result.scan_count} scans with {result.first_run_metrics.object_count} objects"
    return Section(title, tables=tables)


def _build_detail_section(result: SweepResult, scans_title: str, table_prefix: str) -> Section:
    """Returns the section with each variant's AP by class and each run's metrics."""
    class_ap = result.first_run_metrics.class_ap
    classes = [cell for name, cell in make_class_cells(list(class_ap)).items() if not math.isnan(class_ap[name].value)]
    class_rows = [
        [variant, *(result.compute_mean_class_ap(variant, name) for name in classes)] for variant in result.runs
    ]
    metrics = result.metric_names
    run_header = ["variant", "seed", "steps", *(METRIC_TITLES[metric] for metric in metrics)]
    run_rows = [
        [variant, run.seed, run.step_count, *(run.metrics.estimates[metric].value for metric in metrics)]
        for variant, runs in result.runs.items()
        for run in runs
    ]
    tables = [
        Table(f"{table_prefix}classes", ["variant", *classes], class_rows, caption="Mean AP by class"),
        Table(f"{table_prefix}runs", run_header, run_rows, caption="Metrics by run"),
    ]
    return Section(f"On {scans_title}, by class and by run", tables=tables)


def _describe_map_difference(result: SweepResult, variant: str) -> str:
    """Returns a sentence on whether the variant's mAP differs significantly from the baseline's, and if not, why."""
    difference = result.compute_difference(variant, "map")
    low, high = difference.interval
    bootstrap_low, bootstrap_high = compute_percentile_interval(difference.resampled)
    if result.seed_count == 1:
        conclusion = "but one seed is too few to test significance. Pass three or more --seeds."
    elif not low <= 0 <= high:
        conclusion = "which is significant (p < 0.05)."
    elif bootstrap_low <= 0 <= bootstrap_high:
        conclusion = "which is not significant with this many runs and scans. Hold out more subjects to add scans."
    else:
        conclusion = f"which is not significant given the variance over {result.seed_count} seeds. Pass more --seeds."
    direction = "below" if difference.value < 0 else "above"
    return f"{variant} is {100 * abs(difference.value):.1f} points of mAP {direction} {result.baseline}, {conclusion}"
