"""Reproduces the papers' tables, each as one `thz sweep`, and prints our test mAP next to the published one.

All but the reduced tables need an accelerator. Run it again to resume. --config.FIELD=VALUE applies to all rows.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from thz_jax import run_sweep
from thz_jax.cli.arguments import run_command
from thz_jax.cli.flags import parse_args_with_overrides
from thz_jax.cli.runtime import set_up_process
from thz_jax.report.page import Table

Overrides = dict[str, Any]


class Row(NamedTuple):
    name: str
    published_map: float | None
    """In percent. None for a row that the papers do not have."""
    overrides: Overrides
    """Those of a table's first row name the config, and apply to all rows of the table."""


CROSS_ENTROPY: Overrides = {"model.loss": "cross_entropy"}
RESNET_101: Overrides = {"model.depth": 101}
GRID_LOOPS = (10, 20, 30)
PUBLISHED_GRID_AP = {0.05: (69.55, 69.57, 69.49), 0.1: (69.58, 69.63, 69.59), 0.2: (69.56, 69.60, 69.55)}
"""By `hem.ratio`, with one value for each of `GRID_LOOPS`."""

# Reduced runs train on crops instead of downscaled scans: at half the resolution, most objects would cover a single
# position of a stride-16 feature map.
REDUCED: Overrides = {
    "augment.crop_size": (192, 160),
    "augment.object_share": 0.5,
    "augment.mosaic": 0,
    "augment.scale": 0.2,
    "augment.aspect": 0.1,
    "augment.gain": 0.4,
    "train.average_decay": 0.99,
    "train.schedule": "cosine",
    "train.patience": 0,
    "train.validate_every": 10,
}
REDUCED_YOLO = REDUCED | {
    "model.pretrained": "",
    "model.width": 8,
    "model.blocks": (1, 1, 2, 2, 1),
    "model.neck_depth": 3,
    "model.anchors": (),
    "train.batch_size": 8,
    "train.learning_rate": 2e-3,
    "train.backbone_rate": 1,
    "train.max_steps": 10_860,
}
REDUCED_RCNN = REDUCED | {
    "model.head_width": 256,
    "model.dropout": 0,
    "model.proposals": 64,
    "model.regions": 16,
    "train.batch_size": 4,
    "train.learning_rate": 3e-4,
    "train.backbone_rate": 0.2,
    "train.max_steps": 2172,
}
TABLES = {
    "mining": [
        Row("RetinaNet", 54.16, {"config": "hem", "hem.mode": "off"}),
        Row("RetinaNet + HEM_E", 54.41, {"hem.mode": "exchange"}),
        Row("RetinaNet + HEM_A", 54.57, {"hem.mode": "add"}),
        Row("RetinaNet, trained longer without mining", None, {"hem.mode": "control"}),
    ],
    "detectors": [
        Row("RetinaNet-50", 59.00, {"config": "retinanet"}),
        Row("RetinaNet-50 + P2", 60.32, {"config": "retinanet_p2"}),
        Row("RetinaNet-101", 53.60, RESNET_101),
        Row("RetinaNet-50, cross-entropy", 54.58, CROSS_ENTROPY),
        Row("RetinaNet-101, cross-entropy", 47.99, CROSS_ENTROPY | RESNET_101),
        Row("YOLOv3", 39.29, {"config": "yolov3"}),
        Row("YOLOv4", 41.39, {"config": "yolov4"}),
        Row("Faster R-CNN + OHEM", 42.32, {"config": "frcnn_ohem"}),
    ],
    "grid": [
        Row("no mining", 68.01, {"config": "hem_single_class", "hem.mode": "off"}),
        *(
            Row(f"{ratio:.0%} × {loops} loops", ap, {"hem.mode": "add", "hem.ratio": ratio, "hem.loops": loops})
            for ratio, aps in PUBLISHED_GRID_AP.items()
            for loops, ap in zip(GRID_LOOPS, aps, strict=True)
        ),
    ],
    "reduced_yolo": [
        Row("reduced YOLOv3", None, {"config": "yolov3", **REDUCED_YOLO}),
        Row("reduced YOLOv4", None, {"config": "yolov4"}),
    ],
    "reduced_rcnn": [Row("reduced Faster R-CNN", None, {"config": "frcnn_ohem", **REDUCED_RCNN})],
}


def reproduce_table(name: str, output_directory: Path, seeds: list[int], overrides: Overrides) -> Table:
    """Runs the sweep of `TABLES[name]`, and returns each row's measured and published test mAP."""
    rows = TABLES[name]
    shared_overrides = rows[0].overrides | overrides
    config = shared_overrides.pop("config")
    result = run_sweep(
        config,
        output_directory / name,
        vary=[{"name": row.name, **row.overrides} for row in rows[1:]],
        seeds=seeds,
        overrides=shared_overrides,
        name=rows[0].name,
        test=True,
    )
    cells = [
        [row.name, variant["map"]["mean"], "" if row.published_map is None else f"{row.published_map:.2f}"]
        for row, variant in zip(rows, result["test"]["variants"], strict=True)
    ]
    return Table(name, [name, "test mAP", "published"], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--source", default="", metavar="VOC_DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=["mining", "detectors", "grid"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args, overrides = parse_args_with_overrides(parser, None)
    set_up_process()
    overrides = {"data.source": args.source, **overrides}
    tables = [reproduce_table(name, args.out, args.seeds, overrides) for name in args.tables]
    print("", *(table.to_text() for table in tables), sep="\n\n")


if __name__ == "__main__":
    run_command(main)
