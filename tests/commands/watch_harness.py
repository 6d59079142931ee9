"""Drives a `Watcher` without its threads, with a fake model and a fake clock."""

import contextlib
import io
import itertools
import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.commands.test_predict import encode_image, read_verdicts
from tests.support import make_detections, write_files
from tfds_thz.files.csv_io import read_csv
from tfds_thz.scans.images import decode_scan
from thz_jax import InputError
from thz_jax.inference.input_files import LOG_FILE
from thz_jax.inference.result import ScanResult
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.screening.options import PredictOptions
from thz_jax.screening.watch.log import WatchLog
from thz_jax.screening.watch.watcher import Watcher

SCAN_HW = (64, 32)
MARKER_INDEX = (-2, 3)
MARKER_VALUES = {"threat": 255, "unsuitable": 254, "clean": 9}


def make_pixels(kind, seed=0):
    """Returns a random scan whose marker pixel tells `FakeModel` its `kind`."""
    pixels = np.random.default_rng(seed).integers(1, 200, SCAN_HW, np.uint8)
    pixels[0, ::2] = 255  # so that intensity normalization leaves the values unchanged
    pixels[MARKER_INDEX] = MARKER_VALUES[kind]
    return pixels


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


class FakeModel:
    """A model whose result depends only on the marker pixel."""

    classes = ("CK",)
    mode = "fast"
    precision = "float32"
    alarm_rule = ""
    warning_messages = ()
    card = SimpleNamespace(views=("front", "back"), input_hw=SCAN_HW, scanner=None, calibration={})
    operating_point = OperatingPoint()

    def __init__(self, name="fake"):
        self.name = name
        self.variables = {}

    def predict_one(self, scan):
        try:
            pixels = scan if isinstance(scan, np.ndarray) else decode_scan(scan, "the bytes")
        except InputError as error:
            return self.make_result(make_detections(), cause=str(error))
        score = 0.9 if pixels[MARKER_INDEX] == MARKER_VALUES["threat"] else 0.1
        return self.make_result(
            make_detections((0, score, 1, 2, 8, 9)),
            cause="the marker says so" if pixels[MARKER_INDEX] == MARKER_VALUES["unsuitable"] else "",
            size_hw=pixels.shape,
            window_xyxy=(0, 0, *pixels.shape[::-1]),
            pixels=pixels,
        )

    def judge(self, files):
        return (replace(self.predict_one(file.read_bytes()), path=file) for file in files)

    def make_result(self, detections, **fields):
        return ScanResult(
            boxes_xyxy=detections.boxes_xyxy,
            scores=detections.scores,
            labels=detections.labels,
            classes=self.classes,
            operating_point=self.operating_point,
            intensity_rule=2,
            **fields,
        )


class WatchHarness:
    """Drives a `Watcher` on a fake clock. The output directory is inside the watched directory."""

    def __init__(self):
        self.now_s = 1e9
        self.input_directory = Path("in")
        self.output_directory = Path("in/out")
        self.input_directory.mkdir()
        self._seeds = itertools.count(10)

    @contextlib.contextmanager
    def open_watch(self, model=None, **option_fields):
        options = PredictOptions([self.input_directory], self.output_directory, watch=True, **option_fields)
        with options.open_output_directory() as output_directory, WatchLog(self.output_directory / LOG_FILE) as log:
            self.log = log
            self.watcher = Watcher(options, model or FakeModel(), output_directory, log)
            self.advance_clock(0.1)
            yield
            self.failure_count = self.watcher.shut_down()

    def make_png(self, kind="clean"):
        """Returns a scan that repeats no other."""
        return encode_image(make_pixels(kind, next(self._seeds)))

    def write_scan(self, name, content=None, wait_s=0.5, run_inference=True):
        """Writes `content`, by default a new clean scan, and advances the clock by `wait_s`."""
        write_files(self.input_directory, {name: content or self.make_png()})
        file = self.input_directory / name
        for path in (file, *file.parents[:-1]):
            os.utime(path, (0, self.now_s))
        self.advance_clock(wait_s, run_inference)

    def advance_clock(self, duration_s, run_inference=True):
        """Polls every 0.1 s of fake time."""
        for _ in range(round(duration_s * 10)):
            self.now_s += 0.1
            self.watcher.tracker.poll(self.now_s)
            while run_inference and self.watcher.run_step():
                pass

    def read_rows(self, *columns):
        return [tuple(row[column] for column in columns) for row in read_csv(self.output_directory / "verdicts.csv")]

    def read_verdicts(self):
        return read_verdicts(self.output_directory)

    def read_people(self):
        return [(int(row["views"]), row["verdict"]) for row in read_csv(self.output_directory / "people.csv")]

    def read_detections(self):
        return json.loads((self.output_directory / "detections.json").read_text())
