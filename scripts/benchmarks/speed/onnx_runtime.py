"""The ONNX Runtime backend: runs an exported model with the default session options, and reads the file with Pillow."""

from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from speed import BenchmarkCase, DeviceInfo, Workload


def prepare_workload(case: BenchmarkCase, onnx_file: Path, scan_file: Path) -> Workload:
    session = onnxruntime.InferenceSession(onnx_file, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"scan": np.asarray(Image.open(scan_file).convert("L"))})


def get_device_info() -> DeviceInfo:
    return DeviceInfo(f"cpu, ONNX Runtime {onnxruntime.__version__}", peak_memory_bytes=None)
