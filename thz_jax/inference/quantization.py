"""Quantizes and compresses the weights in a model file. Only kernels (rank >= 2) are affected; the rest is small."""

import zlib
from collections.abc import Mapping

import numpy as np

from tfds_thz.files.threads import thread_map
from thz_jax.structures.schema import StoredType

_SCALE_SUFFIX = ":step"
"""Appended to the name of an int8 kernel, for the array of its scale per output channel."""
_SHAPE_SUFFIX = ":shape"
"""Appended to the name of a compressed kernel, for the array of its shape."""
_MAX_KERNEL_VALUE = float(np.finfo(np.float16).max)


def quantize_weights(weights: Mapping[str, np.ndarray], weight_dtype: StoredType) -> dict[str, np.ndarray]:
    """Casts float arrays of rank >= 2 to `weight_dtype`, except those beyond the range of float16, such as masks.

    int8 uses one symmetric scale per output channel (the last axis).
    """
    quantized = {}
    for name, weight in weights.items():
        array = np.asarray(weight)
        is_kernel = array.ndim > 1 and array.dtype.kind == "f" and np.abs(array).max() <= _MAX_KERNEL_VALUE
        if is_kernel and weight_dtype == "int8":
            max_abs = np.abs(array).max(axis=tuple(range(array.ndim - 1)))
            scale = np.where(max_abs == 0, np.float32(1), max_abs / np.float32(127))
            quantized[name + _SCALE_SUFFIX] = scale
            array = np.rint(array / scale)
        quantized[name] = np.asarray(array, weight_dtype if is_kernel else None, order="C")
    return quantized


def dequantize_weights(quantized: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Converts the floats in the result of `quantize_weights` back to float32. Integers keep their dtype."""

    def dequantize_array(name: str) -> np.ndarray:
        array = quantized[name]
        if name + _SCALE_SUFFIX in quantized:
            return array * quantized[name + _SCALE_SUFFIX]
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array

    names = [name for name in quantized if not name.endswith(_SCALE_SUFFIX)]
    return dict(zip(names, thread_map(dequantize_array, names), strict=True))


def compress_weights(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Compresses int8 arrays with zlib, which saves about 10% as most values are near 0. Floats barely compress."""
    compressed = dict(arrays)
    for name, array in arrays.items():
        if array.dtype == np.int8:
            compressed[name] = np.frombuffer(zlib.compress(array.tobytes()), np.uint8)
            compressed[name + _SHAPE_SUFFIX] = np.array(array.shape, np.int64)
    return compressed


def decompress_weights(compressed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Inverts `compress_weights`. Uncompressed arrays are returned unchanged."""

    def decompress_array(name: str) -> np.ndarray:
        if name + _SHAPE_SUFFIX not in compressed:
            return compressed[name]
        content = zlib.decompress(compressed[name].tobytes())
        return np.frombuffer(content, np.int8).reshape(compressed[name + _SHAPE_SUFFIX])

    names = [name for name in compressed if not name.endswith(_SHAPE_SUFFIX)]
    return dict(zip(names, thread_map(decompress_array, names), strict=True))
