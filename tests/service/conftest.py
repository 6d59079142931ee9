import contextlib
import socket
import threading
import time
from unittest import mock

import httpx
import numpy as np
import pytest

from thz_jax.inference.model import Model
from thz_jax.inference.model_file import SHIPPED_FAST_FILE, read_model
from thz_jax.inference.result import ScanResult
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.records import ModelInfo, ViewRecord
from thz_jax.screening.service.server import Service
from thz_jax.screening.service.settings import ServiceSettings

TOKEN = "a-token-for-these-tests"
# File contents that select the result of `FakeModel`.
CLEAR_SCAN = b"clear"
BLURRED_SCAN = b"blurred"
UNREADABLE_SCAN = b"unreadable"
CRASHING_SCAN = b"crashing"
BLUR_CAUSE = "the image is much more blurred than the training scans"
BLUR_OPERATOR_CAUSE = "The scan is blurred"
FORM_HEADERS = {"content-type": "multipart/form-data; boundary=b"}
MODEL_INFO = ModelInfo(
    model="m", weights_crc32=255, classes=("CK",), mode="fast", precision="float32", operating_point=OperatingPoint()
)

_BOX_HALF_WH = np.array([20, 35])
_SCAN_HW = (880, 335)
_SPECKLE_RNG = np.random.default_rng(0)


def make_speckle_scan(seed):
    """Returns the content of a clear scan whose pixels depend only on `seed`. All other scans have new speckle."""
    return f"speckle {seed}".encode()


def _draw_person(rng):
    pixels = np.zeros(_SCAN_HW, np.uint8)
    body = pixels[28:870, 18:317]  # the extent of the generic outline, so that boxes map to it unchanged
    body[...] = rng.integers(160, 224, body.shape, np.uint8)
    return pixels


def make_alarm_scan(*centres_xy):
    """Returns a file content for which `FakeModel` detects one object at each of the centres x0, y0, x1, y1, ..."""
    return f"alarm {' '.join(map(str, centres_xy))}".encode()


class FakeModel(Model):
    """A model without a network: each scan's bytes encode its result. `judge` blocks until `unblocked` is set."""

    warning_messages = ()

    def __init__(self, name="fake", **card_overrides):
        card, _ = read_model(SHIPPED_FAST_FILE)
        # A small input size allows several people per batch.
        card = card.model_copy(update={"input_hw": (192, 96), "scanner": None, **card_overrides})
        super().__init__(card, {"params": {"name": np.frombuffer(name.encode(), np.uint8)}}, fast=True, name=name)
        self.batches = []
        self.unblocked = threading.Event()
        self.unblocked.set()

    def warm_up(self):
        pass

    def judge(self, scans):
        self.batches.append(scans)
        assert self.unblocked.wait(20)
        return map(self._decode_result, scans)

    def _decode_result(self, scan):
        if scan == CRASHING_SCAN:
            raise RuntimeError("the device is lost")
        centres_xy = np.array(scan.split()[1:] if scan.startswith(b"alarm") else [], float).reshape(-1, 2)
        box_count = len(centres_xy)
        fields = {
            "boxes_xyxy": np.hstack([centres_xy - _BOX_HALF_WH, centres_xy + _BOX_HALF_WH]),
            "scores": np.full(box_count, 0.99),
            "labels": np.full(box_count, self.classes.index("CK")),
            "classes": self.classes,
            "operating_point": self.operating_point,
            "intensity_rule": self.card.intensity_rule,
        }
        is_speckle_scan = scan.startswith(b"speckle")
        if not box_count and not is_speckle_scan and scan not in (CLEAR_SCAN, BLURRED_SCAN):
            return ScanResult(**fields, cause="not an image")
        return ScanResult(
            **fields,
            cause=BLUR_CAUSE if scan == BLURRED_SCAN else "",
            size_hw=_SCAN_HW,
            window_xyxy=(0, 0, 335, 880),
            pixels=_draw_person(np.random.default_rng(list(scan)) if is_speckle_scan else _SPECKLE_RNG),
        )


class ServiceClient(httpx.Client):
    def post_screening(self, screening_id=None, **views):
        fields = {name: (f"{name}.png", content) for name, content in views.items()}
        if screening_id:
            fields["id"] = (None, screening_id)
        return self.post("/screenings", files=fields)

    def post_rejected(self):
        """Sends a screening request that gets status 415."""
        return self.post("/screenings", json={})

    def post_outcome(self, entry_id, **fields):
        return self.post(f"/screenings/{entry_id}/outcome", json=fields)

    def list_open_labels(self):
        return [case["label"] for case in self.get("/cases?state=open&limit=500").json()["cases"]]

    def get_screen(self, **parameters):
        return self.get("/screen", params=parameters).raise_for_status().json()

    def start_upload(self, body_prefix):
        """Returns a socket that has sent a screening request up to `body_prefix`, with the boundary "b"."""
        connection = socket.create_connection((self.base_url.host, self.base_url.port), timeout=20)
        connection.sendall(
            b"POST /screenings HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n" + body_prefix
        )
        return connection

    def get_metric(self, name):
        """Returns the value of the Prometheus sample `name`, including its labels, or None if it is absent."""
        lines = self.get("/metrics").text.splitlines()
        return next((float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"{name} ")), None)


def create_client(url, **options):
    # `verify=False` skips loading the CA bundle, which plain HTTP does not use.
    return ServiceClient(base_url=url, trust_env=False, verify=False, timeout=30, **options)


def encode_form(**fields):
    """Returns a multipart body with the boundary "b", whose parts have no file name."""
    part_format = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    return b"".join(part_format % (name.encode(), content) for name, content in fields.items()) + b"--b--\r\n"


def seed_log(path, screenings):
    """Writes screenings with the ids seed1, seed2 and so on, given the (age in seconds, verdict) of each."""
    now_s = time.time()
    with ScreeningLog(path) as log, log.transaction():
        for number, (age_s, verdict) in enumerate(screenings, 1):
            views = [ViewRecord(name="front", verdict="clear" if verdict == "INCOMPLETE" else verdict)]
            if verdict != "INCOMPLETE":
                views.append(ViewRecord(name="back", verdict="clear"))
            with mock.patch("thz_jax.screening.log.time", time=lambda time_s=now_s - age_s: time_s):
                log.add_screening(views, ("front", "back"), MODEL_INFO, id=f"seed{number}")


def wait_until(condition, timeout_s=20):
    """Polls `condition` until it returns a truthy value, and returns that value."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"the condition was not met within {timeout_s} s"
        time.sleep(0.01)
    return value


@pytest.fixture
def model():
    return FakeModel()


@pytest.fixture
def start_service(model, tmp_path):
    """A function that starts a service on a free loopback port, and returns a client with it as `.service`."""
    with contextlib.ExitStack() as resources:

        def start_service(load_model=lambda: model, compile_model=True, **overrides):
            settings = ServiceSettings(**{"port": 0, "log": tmp_path / "log.sqlite", **overrides})
            service = resources.enter_context(Service(load_model, settings))
            resources.callback(model.unblocked.set)
            if compile_model:
                service.reload()
            model.batches.clear()
            client = resources.enter_context(create_client(service.url))
            client.service = service
            return client

        yield start_service
