"""Runs the Grain example of docs/data.md."""

import re
from pathlib import Path

import numpy as np

from tests.support import write_files
from tfds_thz.synthetic import SYNTHETIC_CLASSES, generate_voc_files


def test_documented_grain_example_yields_padded_batches(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    (example,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "import grain" in block]
    labelmap = "".join(f"{name}:::\n" for name in SYNTHETIC_CLASSES)
    write_files(tmp_path / "my_scans", generate_voc_files(15) | {"labelmap.txt": labelmap})
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(example, namespace)

    objects_by_pixels = {scan["image"].tobytes(): scan["objects"] for scan in namespace["scans"]}
    capacity = max(len(objects["label"]) for objects in objects_by_pixels.values())
    object_counts = set()
    batches = list(namespace["batches"])
    assert len(batches) == 2  # of 18 training scans
    for batch in batches:
        assert (batch["image"].shape, batch["boxes_xyxy"].shape) == ((8, 192, 96, 1), (8, capacity, 4))
        for image, boxes_xyxy, labels in zip(batch["image"], batch["boxes_xyxy"], batch["labels"], strict=True):
            expected = objects_by_pixels.pop(image.tobytes())
            assert labels[labels >= 0].tolist() == list(expected["label"])
            np.testing.assert_array_equal(boxes_xyxy[labels >= 0], np.reshape(expected["box_xyxy"], (-1, 4)))
            object_counts.add(len(expected["label"]))
    assert {0, 1, 2} <= object_counts
