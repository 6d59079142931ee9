import jax
import pytest

from thz_jax.config import load_config, resolve_settings
from thz_jax.detectors.interface import init_variables


@pytest.mark.parametrize(
    ("config_name", "num_classes", "reference_count", "stem_parameters_per_channel"),
    [
        ("retinanet_p2", 11, 37_140_039, 7 * 7 * 64),
        ("yolov3", 80, 61_949_149, 3 * 3 * 32),
        ("yolov4", 80, 64_363_101, 3 * 3 * 32),
        ("frcnn_ohem", 20, 137_078_239, 3 * 3 * 64),
    ],
)
def test_parameter_count_matches_reference(config_name, num_classes, reference_count, stem_parameters_per_channel):
    """The reference implementations take RGB images, so their stem has two more input channels."""
    detector = resolve_settings(load_config(config_name), {"model.frozen_stages": "0"}).model.build(num_classes)
    shapes = jax.eval_shape(lambda: init_variables(detector, jax.random.key(0)))
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))
    assert parameter_count == reference_count - 2 * stem_parameters_per_channel
