import json

import jax
import numpy as np
import pytest

from tfds_thz import InputError
from thz_jax.config import load_config, resolve_settings


def resolve_model_settings(config_name, timm_name, **model_fields):
    model_fields = {"pretrained": f"timm/{timm_name}", **model_fields}
    overrides = {f"model.{field}": value for field, value in model_fields.items()}
    return resolve_settings(load_config(config_name), overrides).model


@pytest.mark.parametrize(
    ("timm_name", "expected_parameter_count"),
    # The published counts, minus the classifier and two of the stem's three input channels.
    [
        ("resnet18.a1_in1k", 11_689_512 - 513_000 - 2 * 49 * 64),
        ("resnet26.bt_in1k", 15_995_176 - 2_049_000 - 2 * 49 * 64),
        ("convnext_tiny.fb_in1k", 28_589_128 - 769_000 - 2 * 768 - 2 * 16 * 96),
    ],
)
def test_pretrained_name_selects_architecture(timm_name, expected_parameter_count):
    model = resolve_model_settings("hem", timm_name, norm="batch")
    backbone = model.backbone.build(model.backbone_stages)
    shapes = jax.eval_shape(backbone.init, jax.random.key(0), np.zeros((1, 32, 32, 1), np.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == expected_parameter_count
    assert model.pretrained.endswith(timm_name)


def test_compact_uses_first_three_stages():
    model = resolve_model_settings("compact", "resnet50.a1_in1k")
    assert (model.backbone.kind, model.blocks, model.width, model.bottleneck) == ("resnet", (3, 4, 6), 64, True)


def test_explicit_override_takes_precedence_over_architecture():
    model = resolve_model_settings("compact_short", "convnext_nano.in12k", blocks="2,2,4")
    assert (model.backbone.kind, model.blocks, model.width, model.bottleneck) == ("convnext", (2, 2, 4), 80, False)


def test_config_file_can_set_pretrained_name_and_custom_blocks():
    config = load_config("compact")
    config.model.pretrained = "timm/convnext_small.fb_in1k"
    assert resolve_settings(config).model.blocks == (3, 3, 27)
    config.model.blocks = (3, 3, 6)
    assert resolve_settings(config).model.blocks == (3, 3, 6)
    assert resolve_settings(config, {"model.pretrained": "timm/convnext_small.in12k"}).model.blocks == (3, 3, 6)


def test_stored_config_keeps_its_architecture(tmp_path):
    overrides = {"model.pretrained": "timm/resnet34.a1", "model.blocks": "2,2,2"}
    settings = resolve_settings(load_config("compact_short"), overrides)
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps({"format_version": 5, **settings.model_dump(mode="json")}))
    assert resolve_settings(load_config(str(config_path))) == settings
    assert settings.model.blocks == (2, 2, 2)


@pytest.mark.parametrize("timm_name", ["resnetblur50.bt_in1k", "convnextv2_tiny.fcmae", "vit_base_patch16_224"])
def test_unsupported_architecture_error_names_backbone_interface(timm_name):
    with pytest.raises(InputError, match=r"nets\.backbone\.Backbone"):
        resolve_model_settings("hem", timm_name)
