"""Runs an ONNX export on a split with only onnxruntime and Pillow, and writes the detections for `thz evaluate`."""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the exported .onnx file")
    parser.add_argument("source", type=Path, help="the public dataset's directory, with its split lists")
    parser.add_argument("out", type=Path, help="the JSON file to write, in the COCO results format")
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    session = onnxruntime.InferenceSession(args.model)
    detections = []
    for image_id in (args.source / "ImageSets" / "Main" / f"{args.split}.txt").read_text().split():
        scan = np.asarray(Image.open(args.source / "JPEGImages" / f"{image_id}.jpg").convert("L"))
        boxes_xyxy, scores, labels = session.run(["boxes_xyxy", "scores", "labels"], {"scan": scan})
        for (x1, y1, x2, y2), score, label in zip(boxes_xyxy.tolist(), scores.tolist(), labels.tolist(), strict=True):
            if score > 0:  # padding has a score of 0
                box_xywh = [x1, y1, x2 - x1, y2 - y1]
                detections.append({"image_id": image_id, "category_id": label + 1, "bbox": box_xywh, "score": score})
    args.out.write_text(json.dumps(detections))


if __name__ == "__main__":
    main()
