"""Measures by simulation how often the 95% interval of mAP, and of a paired difference in mAP, has the true value.

Each trial draws a test set from a population whose AP is known, and computes the intervals as an evaluation does. The
true mAP is the population's, over the classes that the test set has. With --detections, a detector's real boxes on one
split are a further population.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thz_jax.cli.arguments import run_command
from thz_jax.cli.flags import add_data_flags, get_data_overrides
from thz_jax.metrics import bootstrap, voc
from thz_jax.metrics.aggregate import extend_map_interval
from thz_jax.metrics.voc import RankedDetections

# The papers' test split, and a detector whose AP by class resembles the shipped models'.
TEST_SCAN_COUNT = 316
OBJECT_COUNTS = (15, 9, 5, 1, 16, 9, 6, 11, 23, 15, 37)
HIT_SCORE_MEANS = (3.4, 4.5, 2.4, 1.2, 1.6, 2.4, 2.2, 3.2, 2.4, 3.8, 1.7)  # false positives score N(0, 1)
MAX_RECALLS = (0.95, 1.0, 0.85, 0.6, 0.7, 0.85, 0.85, 0.95, 0.85, 0.97, 0.7)
SCORE_CORRELATION = 0.7  # between the two detectors
CHALLENGER_GAIN = 0.2
POPULATION_SCAN_COUNT = 200_000

type Rankings = Sequence[RankedDetections]
type DrawSample = Callable[[np.random.Generator], Sequence[Rankings]]
"""Returns the rankings of one or two detectors on a new test set."""


class Coverage(NamedTuple):
    """The fractions of the trials in which an interval contains the true value."""

    percentile: float
    """Of the percentile interval of mAP, without `extend_map_interval`."""
    reported: float
    """Of the interval of mAP that reports state."""
    difference: float
    """Of the interval of the paired difference. NaN with one detector."""


def draw_synthetic_sample(rng: np.random.Generator, scan_count: int, score_offset: float) -> list[Rankings]:
    """Returns the rankings of two correlated detectors. `score_offset` is added to the scores of their hits."""
    detectors: list[list[RankedDetections]] = [[], []]
    for object_count, score_mean, max_recall in zip(OBJECT_COUNTS, HIT_SCORE_MEANS, MAX_RECALLS, strict=True):
        has_object = rng.random(scan_count) < object_count / TEST_SCAN_COUNT
        hit_scans = np.flatnonzero(has_object & (rng.random(scan_count) < max_recall))
        false_count = rng.poisson(3 * (object_count + 5) * scan_count / TEST_SCAN_COUNT)
        scan_indices = np.concatenate([hit_scans, rng.integers(scan_count, size=false_count)])
        is_hit = np.arange(len(scan_indices)) < len(hit_scans)
        shared_noise = rng.normal(0, SCORE_CORRELATION**0.5, len(is_hit))
        for rankings, gain in zip(detectors, (0, CHALLENGER_GAIN), strict=True):
            noise = shared_noise + rng.normal(0, (1 - SCORE_CORRELATION) ** 0.5, len(is_hit))
            order = np.argsort(-(is_hit * (score_mean + score_offset + gain) + noise))
            rankings.append(RankedDetections(scan_indices[order], is_hit[order], has_object.astype(int)))
    return list(detectors)


def draw_real_sample(rng: np.random.Generator, population: Rankings) -> list[Rankings]:
    """Returns the rankings of as many scans as `population` has, drawn from it with replacement."""
    scan_count = len(population[0].object_counts)
    drawn_scans = rng.integers(scan_count, size=scan_count)
    rankings = []
    for ranking in population:
        ranks, scan_indices = np.nonzero(ranking.scan_indices[:, None] == drawn_scans)
        rankings.append(
            RankedDetections(scan_indices, ranking.is_true_positive[ranks], ranking.object_counts[drawn_scans])
        )
    return [rankings]


def bootstrap_map(detectors: Sequence[Rankings]) -> list[bootstrap.Estimate]:
    """Returns the mAP of each detector with its percentile interval."""
    sample_aps = [voc.compute_sample_aps(rankings) for rankings in detectors]

    def compute_statistics(weights: np.ndarray) -> dict[str, np.ndarray]:
        return {
            str(index): voc.average_over_classes(voc.compute_class_aps(rankings, weights), sample_aps[index])
            for index, rankings in enumerate(detectors)
        }

    return list(bootstrap.compute_estimates(compute_statistics, len(detectors[0][0].object_counts)).values())


def measure_coverage(
    rng: np.random.Generator, population: Sequence[Rankings], draw_sample: DrawSample, trial_count: int
) -> Coverage:
    """Returns the coverage of the mAP of `population` over `trial_count` test sets from `draw_sample`."""

    def contains(estimate: bootstrap.Estimate, value: float) -> bool:
        low, high = estimate.interval
        return low <= value <= high

    true_aps = np.array([voc.compute_sample_aps(rankings) for rankings in population])
    trials = []
    for _ in range(trial_count):
        detectors = draw_sample(rng)
        has_objects = [ranking.object_counts.any() for ranking in detectors[0]]
        true_maps = true_aps[:, has_objects].mean(axis=1)
        baseline, *challengers = bootstrap_map(detectors)
        trials.append(
            Coverage(
                percentile=contains(baseline, true_maps[0]),
                reported=contains(extend_map_interval(baseline, detectors[0]), true_maps[0]),
                difference=contains(challengers[0] - baseline, true_maps[1] - true_maps[0]) if challengers else np.nan,
            )
        )
    return Coverage(*np.mean(trials, axis=0).tolist())


def load_real_population(args: argparse.Namespace) -> Rankings:
    """Returns the rankings of `args.detections` on the val split."""
    from thz_jax.evaluation.eval_dataset import load_eval_dataset  # imports TFDS
    from thz_jax.evaluation.predictions import load_predictions

    dataset = load_eval_dataset([], get_data_overrides(args))
    predictions = load_predictions(args.detections, dataset, "val")
    return voc.rank_detections(predictions.records, predictions.detections, len(dataset.classes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400, help="test sets for each population")
    parser.add_argument("--resamples", type=int, default=400, help="a multiple of 100; evaluation uses 2000")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--detections", type=Path, help="a detections.json on the val split of --source")
    add_data_flags(parser, split=False)
    args = parser.parse_args()
    bootstrap.NUM_RESAMPLES = args.resamples
    rng = np.random.default_rng(args.seed)

    def print_coverage(title: str, population: Sequence[Rankings], draw_sample: DrawSample) -> None:
        true_map = np.nanmean(voc.compute_sample_aps(population[0]))
        coverage = measure_coverage(rng, population, draw_sample, args.trials)
        cells = [f"{name} {fraction:.1%}" for name, fraction in coverage._asdict().items() if not np.isnan(fraction)]
        print(f"{title}, mAP {true_map:.1%}: {', '.join(cells)}", flush=True)

    for scan_count, score_offset in ((316, -0.9), (316, 0.0), (316, 1.0), (105, 0.0), (1264, 0.0)):
        print_coverage(
            f"synthetic, {scan_count} scans",
            draw_synthetic_sample(rng, POPULATION_SCAN_COUNT, score_offset),
            partial(draw_synthetic_sample, scan_count=scan_count, score_offset=score_offset),
        )
    if args.detections:
        population = load_real_population(args)
        print_coverage(args.detections.name, [population], partial(draw_real_sample, population=population))


if __name__ == "__main__":
    run_command(main)
