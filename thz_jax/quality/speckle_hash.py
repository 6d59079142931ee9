"""A locality-sensitive hash of a scan's speckle, the fine texture that differs between any two acquisitions.

Copies of one scan have nearly the same hash, also after lossy compression, resizing, mirroring or padding. Two scans of
one person in one pose differ in about half of the bits. The bits are the signs of the texture's autocorrelation, which
has neither phase nor brightness, so no image can be reconstructed from them.

Logs store hashes, so the algorithm and its constants are a stored format. It uses no random numbers, and rounding
differences between library versions change only a few bits.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

NO_HASH = b""
"""The hash of an image without texture. It matches no hash, including itself."""
HASH_SIZE_BYTES = 128
MAX_COPY_DISTANCE = 320
"""The largest Hamming distance, of 1024 bits, at which two scans are copies. See scripts/checks/repeats.py."""

_MIN_SIDE_PX = 32  # a smaller image has too few pixels for independent bits
_MIN_REDUCED_SIDE_PX = 2048  # a larger image is reduced first, which bounds the memory
_BACKGROUND_LEVEL = 16  # grey levels; lossy compression destroys the texture below it
_WEIGHT_FLOOR = 4  # grey levels; compression noise in a black background must not move the grid
_MARGIN_TOLERANCE = 1 / 3  # of the margin's grey level; JPEG's ringing next to the scan stays within it
_GRID_HW = (448, 160)
_GRID_RADIUS_STDDEVS_YX = (2.4, 4.0)
_HIGH_PASS_SIZE = 7
_CONTRAST_WINDOW_SIZE = 5
_NOISE_FLOOR = 0.15  # in square roots of grey levels; weaker texture is not amplified
_MIN_TEXTURE_ENERGY = 200.0  # about the number of textured grid cells
# Each lag (y, x) gives one bit. Smaller vertical lags would measure the scanner's grain, which all of its scans share.
_LAGS_Y = np.arange(8, 136, 2)
_LAGS_X = np.arange(1, 33, 2)
# The inverse Fourier transform at those lags. Without its sine terms, it is the same for a mirror image.
_COSINES_Y = np.cos(2 * np.pi * np.outer(_LAGS_Y, np.fft.fftfreq(_GRID_HW[0]))).astype(np.float32)
_COSINES_X = np.cos(2 * np.pi * np.outer(np.fft.rfftfreq(_GRID_HW[1]), _LAGS_X)).astype(np.float32)


def compute_speckle_hash(pixels: np.ndarray) -> bytes:
    """Returns the hash of a scan, uint8 [H, W], or `NO_HASH` if it is tiny or has no texture."""
    if (reduction_factor := max(pixels.shape) // _MIN_REDUCED_SIDE_PX) > 1:
        pixels = np.asarray(Image.fromarray(pixels).reduce(reduction_factor))
    scan = _crop_bright_margin(pixels)
    if min(scan.shape) < _MIN_SIDE_PX or scan.max() <= _BACKGROUND_LEVEL:
        return NO_HASH
    texture = _extract_texture(_resample_to_grid(scan))
    if np.square(texture).sum() < _MIN_TEXTURE_ENERGY:
        return NO_HASH
    spectrum = np.fft.rfft2(texture)
    power = np.square(spectrum.real) + np.square(spectrum.imag)
    autocorrelation = _COSINES_Y @ (power @ _COSINES_X)
    return np.packbits(autocorrelation > 0).tobytes()


def compute_hash_distance(first_hash: bytes, second_hash: bytes) -> int:
    """Returns the number of bits in which two hashes differ."""
    return (int.from_bytes(first_hash) ^ int.from_bytes(second_hash)).bit_count()


def find_copy_indices(speckle_hash: bytes, other_hashes: Sequence[bytes]) -> list[int]:
    """Returns the indices of those of `other_hashes` that belong to copies of the scan with `speckle_hash`."""
    if speckle_hash == NO_HASH:
        return []
    indices = np.flatnonzero([len(other_hash) for other_hash in other_hashes])
    words = np.frombuffer(speckle_hash, np.uint64)
    other_words = np.frombuffer(b"".join(other_hashes), np.uint64).reshape(len(indices), len(words))
    distances = np.bitwise_count(other_words ^ words).sum(axis=1)
    return indices[distances <= MAX_COPY_DISTANCE].tolist()


def _crop_bright_margin(pixels: np.ndarray) -> np.ndarray:
    """Removes a uniform margin that is brighter than the background. The result is empty for a uniform image."""
    edges = (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1])
    margin_level = max((edge.mean() for edge in edges if np.ptp(edge) <= _MARGIN_TOLERANCE * edge.max()), default=0)
    if margin_level <= _BACKGROUND_LEVEL:
        return pixels
    is_content = np.abs(pixels - np.float32(margin_level)) > _MARGIN_TOLERANCE * margin_level
    row_indices = np.flatnonzero(is_content.any(axis=1))
    column_indices = np.flatnonzero(is_content.any(axis=0))
    if not len(row_indices):
        return pixels[:0, :0]
    return pixels[row_indices[0] : row_indices[-1] + 1, column_indices[0] : column_indices[-1] + 1]


def _resample_to_grid(pixels: np.ndarray) -> np.ndarray:
    """Resamples the person to float32 `_GRID_HW`.

    The grid is placed by the centroid and the standard deviation of the brightness, which follow the content through
    resizing and padding to a fraction of a pixel.
    """
    weights = np.maximum(pixels, _WEIGHT_FLOOR) - _WEIGHT_FLOOR
    bounds = []
    for summed_axis, radius_stddevs in zip((1, 0), _GRID_RADIUS_STDDEVS_YX, strict=True):
        profile = weights.sum(axis=summed_axis, dtype=np.uint32)
        positions = np.arange(len(profile)) + 0.5
        centre = np.average(positions, weights=profile)
        radius = radius_stddevs * np.sqrt(np.average(np.square(positions - centre), weights=profile))
        bounds.append((centre - radius, centre + radius))
    (top, bottom), (left, right) = bounds
    crop_left = int(np.floor(left))
    crop_top = int(np.floor(top))
    crop = Image.fromarray(pixels).crop((crop_left, crop_top, int(right) + 1, int(bottom) + 1))  # pads with black
    box_xyxy = (left - crop_left, top - crop_top, right - crop_left, bottom - crop_top)
    return np.asarray(crop.resize(_GRID_HW[::-1], Image.Resampling.BILINEAR, box_xyxy), np.float32)


def _extract_texture(grid: np.ndarray) -> np.ndarray:
    """Returns the fine texture of `grid`, at unit contrast where it exceeds the noise floor.

    A high-pass filter along each axis in turn removes the body's outline, which mostly runs along an axis, and a
    scanner's stripes. Normalizing the contrast keeps the remaining edges from dominating.
    """
    texture = np.sqrt(np.maximum(grid, _BACKGROUND_LEVEL))
    for axis in (0, 1):
        texture = texture - _compute_moving_average(texture, _HIGH_PASS_SIZE, axis)
    energy = np.square(texture)
    for axis in (0, 1):
        energy = _compute_moving_average(energy, _CONTRAST_WINDOW_SIZE, axis)
    return texture / np.sqrt(energy + _NOISE_FLOOR**2)


def _compute_moving_average(image: np.ndarray, window_size: int, axis: int) -> np.ndarray:
    """Averages over a centred window along `axis`, with edge padding. SciPy's filter is slower, and slow to import."""
    padding = [(0, 0), (0, 0)]
    padding[axis] = (window_size // 2, window_size // 2)
    windows = sliding_window_view(np.pad(image, padding, mode="edge"), window_size, axis)
    total = windows[..., 0].copy()
    for offset in range(1, window_size):
        total += windows[..., offset]
    return total / window_size
