"""Prints the metrics on val and test combined. In either split alone, 2% of the empty scans is only two or three."""

import argparse
from pathlib import Path

from thz_jax.cli.arguments import run_command
from thz_jax.cli.flags import add_data_flags, get_data_overrides
from thz_jax.cli.runtime import set_up_output
from thz_jax.evaluation.eval_dataset import load_eval_dataset
from thz_jax.evaluation.predictions import load_predictions
from thz_jax.experiments.model_selection import SelectionSet
from thz_jax.report.glossary import METRIC_TITLES
from thz_jax.report.page import Table

SPLITS = ("val", "test")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for split in SPLITS:
        parser.add_argument(split, type=Path, help=f"the detections.json of `thz evaluate --split={split}`")
    add_data_flags(parser, split=False)
    args = parser.parse_args()
    set_up_output()
    dataset = load_eval_dataset([], get_data_overrides(args))
    predictions = {split: load_predictions(getattr(args, split), dataset, split) for split in SPLITS}
    eval_set = SelectionSet(dataset, {split: predictions[split].records for split in SPLITS})
    detections = [scan_detections for split in SPLITS for scan_detections in predictions[split].detections]
    estimates = eval_set.compute_metrics(detections).estimates
    rows = [[title, estimates[name]] for name, title in METRIC_TITLES.items() if name in estimates]
    print(Table("", (f"on {len(eval_set.records)} scans", "percent (95% interval)"), rows).to_text())


if __name__ == "__main__":
    run_command(main)
