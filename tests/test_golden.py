"""The shipped models' boxes and scores on synthetic scans equal the recorded ones.

After replacing a shipped model, record them again with `python -m tests.test_golden`.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import thz_jax
from tfds_thz import synthetic

GOLDEN_FILE = Path(__file__).parent / "stored" / "golden_detections.json"
MODEL_NAMES = ("shipped", "shipped_fast")
# Score and box tolerances. CPUs differ in their summation order, which rounding to bfloat16 amplifies.
TOLERANCES = {"float32": (1e-4, 0.05), "bfloat16": (0.01, 1.0)}
TOP_K = 3


def make_scans():
    """Returns two scans of the public scanner's size, with its dark background and its speckle."""
    scans = []
    for seed, items in enumerate([[("GA", "C"), ("KK", "LT")], [("CP", "W"), ("SS", "RT")]]):
        rng = np.random.default_rng(seed)
        pixels, _ = synthetic.draw_scan(rng, items)
        enlarged = np.asarray(Image.fromarray(pixels).resize((335, 880), Image.Resampling.NEAREST))
        scans.append((0.5 * enlarged * rng.gamma(6, 1 / 6, enlarged.shape)).clip(0, 255).astype(np.uint8))
    return scans


def detect_rows(model_name, precision):
    """Returns an array [N, 6] of label, score and box for each scan, by descending score."""
    model = thz_jax.load(model_name, fast=model_name == "shipped_fast", precision=precision)
    results = [model.detect(scan) for scan in make_scans()]
    return [np.column_stack([result.labels, result.scores, result.boxes_xyxy]) for result in results]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_shipped_model_matches_golden_detections(model_name, precision):
    score_tolerance, box_tolerance = TOLERANCES[precision]
    golden = json.loads(GOLDEN_FILE.read_text())[model_name][precision]
    for actual, expected in zip(detect_rows(model_name, precision), np.array(golden), strict=True):
        np.testing.assert_allclose(actual[:TOP_K, 1], expected[:, 1], atol=score_tolerance, rtol=0)
        # Detections with nearly equal scores can swap ranks, so each is matched by its label and box.
        for label, score, *box in expected:
            same_class = actual[actual[:, 0] == label]
            closest = same_class[np.abs(same_class[:, 2:] - box).max(axis=1).argmin()]
            assert closest[1] == pytest.approx(score, abs=score_tolerance)
            np.testing.assert_allclose(closest[2:], box, atol=box_tolerance, rtol=0)


if __name__ == "__main__":
    recorded = {
        model_name: {
            precision: [rows[:TOP_K].round(6).tolist() for rows in detect_rows(model_name, precision)]
            for precision in TOLERANCES
        }
        for model_name in MODEL_NAMES
    }
    GOLDEN_FILE.write_text(json.dumps(recorded) + "\n")
