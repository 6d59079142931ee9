import math

import jax
import numpy as np
import pytest

from thz_jax.ops.roi_pool import roi_pool

STRIDE_PX = 16


def reference_roi_pool(features, boxes_xyxy, output_size, cotangent):
    """Returns the pooled features, and the gradient of `features` for the output gradient `cotangent`."""
    height, width, channels = features.shape
    pooled = np.zeros(cotangent.shape)
    gradient = np.zeros(features.shape)
    for box_index, box in enumerate(boxes_xyxy):
        x1, y1, x2, y2 = np.floor(box / STRIDE_PX + 0.5).astype(int).clip(0, (width - 1, height - 1) * 2)
        roi_height = y2 - y1 + 1
        roi_width = x2 - x1 + 1
        for i, j, channel in np.ndindex(output_size, output_size, channels):
            rows = range(math.floor(i * roi_height / output_size), math.ceil((i + 1) * roi_height / output_size))
            columns = range(math.floor(j * roi_width / output_size), math.ceil((j + 1) * roi_width / output_size))
            argmax = max(((y1 + y, x1 + x, channel) for y in rows for x in columns), key=features.__getitem__)
            pooled[box_index, i, j, channel] = features[argmax]
            gradient[argmax] += cotangent[box_index, i, j, channel]
    return pooled, gradient


@pytest.mark.parametrize(("height", "width", "output_size"), [(55, 21, 7), (9, 30, 3), (1, 2, 7)])
def test_roi_pool_matches_reference(height, width, output_size):
    rng = np.random.default_rng(height)
    features = rng.normal(size=(height, width, 2)).astype(np.float32)
    random_boxes = np.sort(rng.uniform(0, STRIDE_PX, (20, 2, 2)) * (width, height), axis=1).reshape(-1, 4)
    full_image_box = [0, 0, STRIDE_PX * width, STRIDE_PX * height]
    one_pixel_box = [3, 3, 4, 4]
    boxes_xyxy = np.vstack([random_boxes, full_image_box, one_pixel_box]).astype(np.float32)
    cotangent = rng.normal(size=(len(boxes_xyxy), output_size, output_size, 2)).astype(np.float32)

    pooled, vjp = jax.vjp(jax.jit(lambda x: roi_pool(x, boxes_xyxy, STRIDE_PX, output_size)), features)
    expected_pooled, expected_gradient = reference_roi_pool(features, boxes_xyxy, output_size, cotangent)
    np.testing.assert_array_equal(pooled, expected_pooled)
    np.testing.assert_allclose(vjp(cotangent)[0], expected_gradient, atol=1e-4)
