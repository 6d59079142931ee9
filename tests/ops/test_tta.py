import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import zoom

from thz_jax.ops import boxes
from thz_jax.ops.tta import augment_images, resize_bilinear
from thz_jax.structures.batch import Images

PIXELS = np.random.default_rng(0).uniform(0, 255, (23, 17)).astype(np.float32)
OUTPUT_SIZES_HW = [(23, 17), (9, 12), (40, 5)]


@pytest.mark.parametrize("size_hw", OUTPUT_SIZES_HW)
def test_resize_with_antialiasing_matches_pillow(size_hw):
    expected = Image.fromarray(PIXELS).resize(size_hw[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(resize_bilinear(PIXELS[None], size_hw, antialias=True)[0], expected, atol=1e-3)


@pytest.mark.parametrize("size_hw", OUTPUT_SIZES_HW)
def test_resize_without_antialiasing_matches_scipy(size_hw):
    expected = zoom(PIXELS, np.divide(size_hw, PIXELS.shape), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(resize_bilinear(PIXELS[None], size_hw, antialias=False)[0], expected, atol=1e-3)


@pytest.mark.parametrize(("scale", "flip"), [(1, True), (1.3, False), (0.8, True)])
def test_augmented_coordinates_map_back_to_image_and_scan(scale, flip):
    pixels = np.zeros((1, 60, 40), np.uint8)
    pixels[0, 10:20, 4:14] = 200  # a square centered on (9, 15)
    images = Images(pixels=pixels, to_scan=np.diag([1 / 40, 1 / 60, 1])[None, :2])
    augmented, to_original = augment_images(images, scale=scale, flip=flip)

    intensity = augmented.pixels[0]
    rows, columns = np.indices(intensity.shape) + 0.5
    centroid_xy = np.array([np.average(columns, weights=intensity), np.average(rows, weights=intensity)])
    np.testing.assert_allclose(boxes.transform_points(centroid_xy, to_original), [9, 15], atol=0.1)
    np.testing.assert_allclose(boxes.transform_points(centroid_xy, augmented.to_scan[0]), [9 / 40, 15 / 60], atol=0.003)
