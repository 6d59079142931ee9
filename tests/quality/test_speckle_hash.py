import hashlib
import io
import itertools

import numpy as np
import pytest
from PIL import Image

from tfds_thz.synthetic import draw_scan
from thz_jax.quality.speckle_hash import (
    HASH_SIZE_BYTES,
    MAX_COPY_DISTANCE,
    NO_HASH,
    compute_hash_distance,
    compute_speckle_hash,
    find_copy_indices,
)

SCANS = [draw_scan(np.random.default_rng(seed), [])[0] for seed in range(8)]
MARGINS_PX = ((5, 18), (11, 3))
STORED_HASH = bytes.fromhex(
    "52962549abfb4084576bacd56a3256aa99156eea910a5c10ace7921445dbe8489726ed5540d916aeb4114d6f3ab744c9"
    "b75fa9a2d5444a3bb50d54d4894048aeb66b2f94595996c66b3bb4a54650ab37b56c2a93d95465ed5a16a88a1537ea94"
    "4dc993aaa645f9b5d64a6ca3b15d7e8e55a2985666d92d6ad0945ec9a5fe1330"
)


def compress_jpeg(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=75)
    return np.asarray(Image.open(buffer))


def resize_image(pixels, size_wh):
    return np.asarray(Image.fromarray(pixels).resize(size_wh, Image.Resampling.BICUBIC))


COPY_TRANSFORMS = {
    "jpeg": compress_jpeg,
    "mirrored": np.fliplr,
    "gain": lambda pixels: np.rint(0.8 * pixels).astype(np.uint8),
    "black margin": lambda pixels: np.pad(pixels, MARGINS_PX),
    "white margin": lambda pixels: np.pad(pixels, MARGINS_PX, constant_values=255),
    "enlarged": lambda pixels: resize_image(pixels, (140, 300)),
    "very large": lambda pixels: resize_image(pixels, (200, 4200)),
}


@pytest.mark.parametrize("transform", COPY_TRANSFORMS.values(), ids=COPY_TRANSFORMS)
def test_copy_matches_only_its_original(transform):
    hashes = [compute_speckle_hash(pixels) for pixels in SCANS[:3]]
    for index, pixels in enumerate(SCANS[:3]):
        assert find_copy_indices(compute_speckle_hash(transform(pixels)), hashes) == [index]


@pytest.mark.parametrize("background_level", [0, 120])
def test_one_pose_with_new_speckle_is_no_copy(background_level):
    """The body and the scanner's stripes are the same in each scan, and only the speckle differs."""
    rng = np.random.default_rng(0)
    body = resize_image(resize_image(SCANS[0], (24, 48)), (96, 192)) + rng.uniform(0, 20, 96) + background_level
    scans = [(body * rng.gamma(100, 0.01, body.shape)).clip(0, 255).astype(np.uint8) for _ in range(6)]
    hashes = [compute_speckle_hash(pixels) for pixels in scans]
    assert {len(speckle_hash) for speckle_hash in hashes} == {HASH_SIZE_BYTES}
    assert min(itertools.starmap(compute_hash_distance, itertools.combinations(hashes, 2))) > MAX_COPY_DISTANCE


@pytest.mark.parametrize(
    "pixels",
    [np.zeros((90, 40)), np.full((90, 40), 200), np.full((1, 1), 99), np.eye(1, 50, 7) * 255, np.indices((90, 40))[0]],
    ids=["black", "grey", "one pixel", "one dot", "gradient"],
)
def test_image_without_texture_has_no_hash(pixels):
    assert compute_speckle_hash(pixels.astype(np.uint8)) == NO_HASH


def test_find_copy_indices_applies_the_limit_and_ignores_missing_hashes():
    def make_hash(set_bit_count):
        return (2**set_bit_count - 1).to_bytes(HASH_SIZE_BYTES)

    hashes = [NO_HASH, make_hash(MAX_COPY_DISTANCE + 1), make_hash(MAX_COPY_DISTANCE), make_hash(0)]
    assert find_copy_indices(make_hash(0), hashes) == [2, 3]
    assert find_copy_indices(NO_HASH, hashes) == []
    assert find_copy_indices(make_hash(0), []) == []


def test_hash_matches_the_one_that_logs_have_stored():
    noise = np.frombuffer(hashlib.shake_128(b"speckle").digest(192 * 96), np.uint8).reshape(192, 96)
    assert compute_hash_distance(compute_speckle_hash(noise), STORED_HASH) <= 16
