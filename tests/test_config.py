import pytest
from pydantic import BaseModel

from tfds_thz import InputError
from thz_jax.config import CONFIG_DIR, load_config, resolve_settings

CONFIG_NAMES = sorted(path.stem for path in CONFIG_DIR.glob("*.py"))


def test_config_loads_by_name_or_path():
    assert resolve_settings(load_config(str(CONFIG_DIR / "retinanet.py"))) == resolve_settings(load_config("retinanet"))
    assert resolve_settings(load_config("compact")).eval.splits == ("val",)


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_every_field_is_documented(name):
    reference = (CONFIG_DIR.parent / "docs" / "configs.md").read_text()
    for group, value in resolve_settings(load_config(name)):
        fields = type(value).model_fields if isinstance(value, BaseModel) else [group]
        for field in fields:
            assert f"`{field}`" in reference


@pytest.mark.parametrize("text", ["F1,M2", "('F1', 'M2')", '["F1","M2"]', " F1, M2,"])
def test_sequence_override_is_parsed_from_string(text):
    assert resolve_settings(load_config("hem"), {"data.holdout_subjects": text}).data.holdout_subjects == ("F1", "M2")


def test_field_reference_follows_override():
    config = load_config("hem")
    assert resolve_settings(config, {"model.depth": "18"}).model.pretrained == "timm/resnet18.tv_in1k"
    assert resolve_settings(config, {"model.pretrained": "mine", "model.depth": "18"}).model.pretrained == "mine"
    assert resolve_settings(config).model.pretrained == "timm/resnet50.tv_in1k"


@pytest.mark.parametrize(
    ("field", "value", "expected_message"),
    [
        ("hem.ration", "0.2", "did you mean hem.ratio"),
        ("hem.ratio", "10", "hem.ratio: .*less than or equal to 1"),
        ("hem.mode", "adds", "hem.mode: .*'add', 'exchange', 'control' or 'off'"),
        ("hem.loops", "many", "hem.loops must be a number"),
        ("hem.loops", "2.5", "hem.loops: .*integer"),
        ("hem.regions", "0.2", "requires training on crops"),
        ("model.depth", "51", "model.depth"),
        ("model.pretrained", "", "frozen layers do not learn"),
        ("train.accumulate", "3", "multiple of accumulate"),
        ("data.classes", "a,A", "distinct"),
        ("data.single_class", "perhaps", "data.single_class"),
        ("eval.splits", "tset", "eval.splits"),
    ],
)
def test_invalid_override_is_rejected(field, value, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_settings(load_config("hem"), {field: value})


def test_hard_regions_require_crops():
    with pytest.raises(InputError, match="requires training on crops"):
        resolve_settings(load_config("hem_crops"), {"hem.regions": 0.2, "augment.crop_size": ()})


def test_invalid_or_missing_config_file_is_rejected(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text((CONFIG_DIR / "hem_exchange.py").read_text().replace("hem.mode", "hem.mood"))
    with pytest.raises(InputError, match="mood"):
        load_config(str(path))
    with pytest.raises(InputError, match=r"config nowhere/hem\.py not found"):
        load_config("nowhere/hem.py")


def test_region_and_object_fractions_sum_to_at_most_one():
    with pytest.raises(InputError, match="must sum to at most 1"):
        resolve_settings(load_config("compact"), {"hem.regions": 0.5})
