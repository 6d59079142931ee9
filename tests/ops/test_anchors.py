import numpy as np

from thz_jax.ops import anchors


def test_grid_anchors_are_in_row_major_order():
    shapes_wh = anchors.generate_anchor_shapes(sizes_px=[16], aspect_ratios=[1, 4])
    anchors_xyxy = anchors.generate_grid_anchors((2, 3), stride_px=8, shapes_wh=shapes_wh)
    assert anchors_xyxy.shape == (12, 4)
    assert anchors_xyxy[np.array([0, 1, 2, 6])].tolist() == [
        [-4, -4, 12, 12],
        [0, -12, 8, 20],
        [4, -4, 20, 12],
        [-4, 4, 12, 20],
    ]
