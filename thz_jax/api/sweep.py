"""The entry point of a sweep."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from tfds_thz.errors import InputError
from tfds_thz.files.output import open_output_directory
from tfds_thz.files.sources import list_source_paths
from tfds_thz.logs import RESULT, get_logger
from thz_jax.experiments.planning import resolve_seeds
from thz_jax.experiments.sweep import Sweep, build_ensembles, build_variants
from thz_jax.experiments.sweep_results import save_sweep_report
from thz_jax.report.results import METRICS_FILE, REPORT_FILE

logger = get_logger(__name__)


def run_sweep(
    config: str | os.PathLike[str] | ConfigDict,
    workdir: str | os.PathLike[str],
    vary: Sequence[Mapping[str, Any]] = (),
    *,
    committees: Sequence[Mapping[str, Any]] = (),
    seeds: Sequence[int] = (),
    overrides: Mapping[str, Any] | None = None,
    name: str = "",
    test: bool = False,
    fast: bool = False,
    only: Sequence[int] = (),
    gallery: bool = False,
) -> dict[str, Any]:
    """Trains variants of a config with several seeds, and compares each variant with the first.

    The variants are evaluated on the val split and on the subjects in `data.holdout_subjects`. Finished runs in
    `workdir` are reused, so calling it again resumes or extends the sweep.

    Example:
      result = thz_jax.run_sweep(
          "compact_short",
          "runs/ideas",
          vary=[{"augment.blend": 0}, {"name": "finer", "model.zoom": 0.6}],
          seeds=[0, 1, 2],
          overrides={"data.source": "my_scans"},
      )
      print(result["variants"][1]["map"]["difference_ci95"])

    Args:
      config: the first variant: the name of a bundled config, the path of a config file, or a config.
      workdir: the directory for the runs, report.html, metrics.json and tables/.
      vary: for each further variant, the config fields in which it differs. The key "config" replaces its base config,
        and "name" sets its name in the tables.
      committees: ensembles of variants, which become further rows and need no training. Each has "members", a list of
        1-based variant numbers, and optionally "weights", "vote_iou", "vote_power", "one_pass" and "name".
      seeds: the seeds with which each variant is trained. The default is the config's seed.
      overrides: config fields for all variants, such as {"data.source": "my_scans"}.
      name: the name of the first variant in the tables. The default is the config's name.
      test: also evaluate on the source's test split. Set it only after model selection is final.
      fast: evaluate every row without test-time augmentation. That reruns inference, so the model files must exist.
      only: train only the variants with these 1-based numbers and compare nothing, so that other processes can train
        the remaining ones in parallel.
      gallery: also write each run's gallery.html, which shows scans.

    Returns:
      The content of metrics.json, or an empty dict if `only` is given. "variants" has an entry for each variant with
      its "name", its "runs", and for each metric the "mean", "sd", "difference" and "difference_ci95", as fractions.
      "verdicts" has a sentence on each difference in mAP, and "test" the results on the test split, or None.

    Raises:
      InputError: an argument is invalid, or `workdir` contains a run with a different config or dataset. All variants
        are validated before the first one trains.
    """
    workdir = Path(workdir).expanduser()
    variants = build_variants(config, [{"name": name}, *vary], overrides or {}, test)
    seeds = resolve_seeds(seeds, default_seed=variants[0].settings.seed)
    if not all(1 <= number <= len(variants) for number in only):
        raise InputError(
            f"only (--only-variant) must contain variant numbers from 1 to {len(variants)}, where 1 is the base "
            f"config, got {list(only)}"
        )
    ensembles = build_ensembles(committees, variants)
    if only:
        Sweep(variants, seeds, workdir).train_variants([variants[number - 1].name for number in only], gallery)
        return {}

    data_settings = [variant.settings.data for variant in variants]
    inputs = [path for data in data_settings for path in (*list_source_paths(data.source), data.people)]
    with open_output_directory(workdir, "sweep", inputs, [METRICS_FILE, REPORT_FILE]) as output:
        sweep = Sweep(variants, seeds, workdir)
        sweep.train_variants([variant.name for variant in variants], gallery)
        result = sweep.evaluate_variants(sweep.selection_set, ensembles, fast)
        test_result = sweep.evaluate_variants(sweep.test_set, ensembles, fast) if sweep.test_set else None
        metrics, summary = save_sweep_report(output, result, list(sweep.selection_set.subsets), test_result, fast)
    logger.info(summary, extra=RESULT)
    return metrics
