"""Measures on val whether the order of `to_label.csv` ranks the scans with incorrect pre-annotations first."""

import argparse

import numpy as np

import thz_jax
from tfds_thz.records import ScanRecord
from thz_jax.cli.runtime import set_up_process
from thz_jax.evaluation.eval_dataset import load_eval_dataset
from thz_jax.metrics.detections import Detections, pairwise_iou
from thz_jax.metrics.voc import MATCH_IOU
from thz_jax.screening.uncertainty import compute_uncertainty

TOP_FRACTIONS = (0.1, 0.25, 0.5)


def needs_correction(alarms: Detections, record: ScanRecord) -> bool:
    """Returns True if an alarm matches no annotation of its class, or an annotation matches no alarm."""
    overlaps = pairwise_iou(alarms.boxes_xyxy, record.boxes_xyxy) >= MATCH_IOU
    matches = overlaps & (alarms.labels[:, None] == record.labels)
    return not (matches.any(axis=0).all() and matches.any(axis=1).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a directory of annotated scans")
    parser.add_argument("--model", default="shipped_fast", metavar="RUN")
    args = parser.parse_args()
    set_up_process()
    model = thz_jax.load(args.model)
    dataset = load_eval_dataset([model.card], {"source": args.source})
    records = dataset.get_split("val")

    is_incorrect = []
    sort_keys: dict[str, list[float]] = {"uncertainty": [], "highest score": []}
    for record, result in zip(records, model.judge(map(dataset.reader.read_pixels, records)), strict=True):
        is_incorrect.append(needs_correction(result.alarms, record))
        sort_keys["uncertainty"].append(compute_uncertainty(result).value)
        sort_keys["highest score"].append(result.scores.max(initial=0))

    print(f"{sum(is_incorrect)} of {len(records)} scans have a missing box, an extra box or a wrong class.")
    top_counts = [round(fraction * len(records)) for fraction in TOP_FRACTIONS]
    for name, keys in sort_keys.items():
        ranked = np.array(is_incorrect)[np.argsort(-np.array(keys), kind="stable")]
        print(f"By {name}:", ", ".join(f"{ranked[:count].sum()} of the first {count}" for count in top_counts))


if __name__ == "__main__":
    main()
