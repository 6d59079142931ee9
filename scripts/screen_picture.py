"""Generates docs/screen.png: a screenshot of the operator's page, with synthetic people and no trained model."""

import argparse
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tfds_thz.synthetic import draw_scan
from thz_jax.inference.model import Model
from thz_jax.inference.model_file import SHIPPED_FAST_FILE, read_model
from thz_jax.inference.result import ScanResult
from thz_jax.screening.service.server import Service
from thz_jax.screening.service.settings import ServiceSettings

PEOPLE = [  # the objects of each view, as CLASS:BODY_REGION
    {"front": "CP:W", "back": "none"},
    {"front": "none", "back": "none"},
    {"front": "none"},
    {"front": "none", "back": "none"},
    {"front": "GA:RT CP:C", "back": "KK:LA"},
]
OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class GroundTruthModel(Model):
    """Renders the synthetic scan that each upload describes, and returns its true boxes as detections."""

    def __init__(self) -> None:
        card, variables = read_model(SHIPPED_FAST_FILE)
        super().__init__(card, variables, fast=True, name="example")
        self._rng = np.random.default_rng(0)

    @property
    def warning_messages(self) -> list[str]:
        return []

    def warm_up(self) -> None:
        pass

    def judge(self, scans: Any) -> Iterator[ScanResult]:
        for description in scans:
            objects = re.findall(r"([A-Z]{2}):([A-Z]+)", description.decode(errors="replace"))
            pixels, (_, *annotations) = draw_scan(self._rng, objects)  # the first annotation is the person
            height, width = pixels.shape
            yield ScanResult(
                boxes_xyxy=np.array([box_xyxy for _, box_xyxy in annotations], float).reshape(-1, 4),
                scores=np.ones(len(annotations)),
                labels=np.array([self.classes.index(name) for name, _ in annotations], int),
                classes=self.classes,
                operating_point=self.operating_point,
                intensity_rule=self.card.intensity_rule,
                size_hw=(height, width),
                window_xyxy=(0, 0, width, height),
                pixels=pixels,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/screen.png")
    args = parser.parse_args()
    if not (chromium := os.environ.get("THZ_CHROMIUM") or shutil.which("chromium")):
        parser.error("install chromium, or set THZ_CHROMIUM to its path")
    with (
        tempfile.TemporaryDirectory() as log_directory,
        Service(GroundTruthModel, ServiceSettings(port=0, log=f"{log_directory}/log.sqlite")) as service,
        sync_playwright() as playwright,
    ):
        service.reload()
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(service.url)
        for person in PEOPLE:
            files = {view: description.encode() for view, description in person.items()}
            httpx.post(f"{service.url}/screenings", files=files, trust_env=False, timeout=60).raise_for_status()
        expect(page.get_by_role("button", name=f"Found nothing N No. {len(PEOPLE)}")).to_be_enabled(timeout=60_000)
        page.screenshot(path=args.out)
    Image.open(args.out).convert("RGB").quantize(128, dither=Image.Dither.NONE).save(args.out, optimize=True)


if __name__ == "__main__":
    main()
