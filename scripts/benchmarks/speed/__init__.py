"""The backends of the framework comparisons. Each runs in a separate process and imports only its own framework.

A backend is a module with `prepare_workload(case, ...) -> Workload` and `get_device_info() -> DeviceInfo`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SCAN_HW = (880, 335)
NUM_CLASSES = 11
BOXES_XYXY = np.array([[120, 300, 161, 371], [200, 600, 222, 630], [60, 150, 130, 280]], np.float32)
"""Three objects, the maximum in a scan of the public dataset."""
SHIPPED_MODELS = {"default": ("shipped", False), "fast": ("shipped_fast", True)}
"""The arguments `model` and `fast` of `thz_jax.load`, by task. These tasks read one file per call."""
Workload = Callable[[], object]
"""Runs one iteration, including the transfers from and to host memory."""


class BenchmarkCase(NamedTuple):
    backend: str
    """A key of `timing.BACKEND_MODULES`."""
    task: str
    """One of "inference", "mining", "train", or a key of `SHIPPED_MODELS`."""
    mode: str
    """A precision, or a variant that the backend defines."""
    batch_size: int


class DeviceInfo(NamedTuple):
    name: str
    peak_memory_bytes: int | None
    """None on a CPU."""


def generate_random_scans(count: int) -> np.ndarray:
    """Returns uint8 noise of shape [count, *SCAN_HW]."""
    return np.random.default_rng(0).integers(0, 256, (count, *SCAN_HW), np.uint8)
