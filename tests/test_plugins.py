"""Tests the plug-in example of docs/extending.md, and common errors in plug-ins."""

import json
import re
import shutil
from pathlib import Path
from typing import Literal

import pytest

import thz_jax
from tests.support import make_random_variables, run_python
from tfds_thz import InputError
from tfds_thz.files.csv_io import read_csv
from thz_jax import export, train
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.detectors.retinanet import RetinaNetSettings
from thz_jax.training.settings import read_settings

EXTENDING_PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
EXAMPLE_SOURCE, *_ = re.findall(r"```python\n(.*?)```", EXTENDING_PAGE, re.S)


@pytest.fixture(scope="module")
def plugin_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "mine.py"
    path.write_text(EXAMPLE_SOURCE)
    return path


@pytest.fixture(scope="module")
def plugin_run(plugin_path, voc):
    overrides = {
        "data.source": voc,
        "model.box_weight": 3,
        "augment.transforms.speckle.strength": 0.2,
        "eval.splits": "val",
    }
    workdir = plugin_path.parent / "run"
    override_flags = [f"--config.{field}={value}" for field, value in overrides.items()]
    train.main([f"--config={plugin_path}", f"--workdir={workdir}", *override_flags])
    return workdir


def test_run_uses_custom_detector_backbone_transform_and_ranking(plugin_run):
    settings = read_settings(plugin_run / "config.json")
    model = thz_jax.load(plugin_run)
    assert (type(model.detector).__name__, model.card.model.box_weight) == ("Weighted", 3)
    assert "Conv_0" in model.variables["params"]["backbone"]
    custom_transforms = settings.augment.build_transforms()[1:]
    assert [(transform.kind, transform.strength) for transform in custom_transforms] == [("speckle", 0.2)]
    assert float(read_csv(plugin_run / "history.csv")[0]["loss_weighted_box"]) > 0
    object_counts = {record.id: len(record.labels) for record in open_dataset(settings.data).get_split("train")}
    ranked_counts = [object_counts[row["scan"]] for row in read_csv(plugin_run / "hem/round_01.csv")]
    assert ranked_counts == sorted(object_counts.values(), reverse=True)


def test_plugin_run_resumes_and_exports(plugin_run, tmp_path):
    copy = shutil.copytree(plugin_run, tmp_path / "copy")
    shutil.rmtree(max(copy.glob("checkpoints/latest/*")))
    train.main([f"--config={copy / 'config.json'}"])
    assert (copy / "model.safetensors").read_bytes() == (plugin_run / "model.safetensors").read_bytes()
    export.main([f"--model={copy}", "--format=stablehlo", f"--out={tmp_path / 'mine.stablehlo'}"])
    assert (tmp_path / "mine.stablehlo").stat().st_size > 10_000


def test_new_process_requires_plugin_flag(plugin_run, plugin_path, voc, tmp_path):
    args = ["-m", "thz_jax.predict", f"--model={plugin_run}", f"--out={tmp_path}", min(voc.glob("JPEGImages/*"))]
    result = run_python(*args)
    assert result.returncode == 1
    assert re.search("kind 'weighted'.*--plugin=FILE_OR_MODULE", result.stderr)
    result = run_python(*args, f"--plugin={plugin_path}")
    assert not re.search("error:|Traceback", result.stderr)  # the model's description mentions its "errors"
    assert re.search(r"\.png: (ALARM|UNSUITABLE|clear)", result.stdout)
    assert isinstance(json.loads((tmp_path / "detections.json").read_text()), list)


def test_subclass_requires_unique_kind():
    expected_message = r"'retinanet' is already registered by RetinaNetSettings\. Give InheritedKind a unique kind"
    with pytest.raises(InputError, match=expected_message):

        class InheritedKind(RetinaNetSettings):
            pass

    with pytest.raises(InputError, match="'compact' is already registered"):

        class CompactSettings(RetinaNetSettings):
            kind: Literal["compact"] = "compact"


def test_misspelled_transform_field_gets_suggestion(plugin_path):
    with pytest.raises(InputError, match=r"did you mean augment\.transforms\.speckle\.strength"):
        resolve_settings(load_config(str(plugin_path)), {"augment.transforms.speckle.strenght": "1"})


def test_retinanet_accepts_convnext_backbone():
    overrides = {"model.backbone.kind": "convnext", "model.blocks": "1,1,2,1", "model.width": "8"}
    detector = resolve_settings(load_config("demo"), overrides).model.build(2)
    backbone_params = make_random_variables(detector)["params"]["backbone"]
    assert backbone_params["stages.2.blocks.1"]["mlp.fc1"]["kernel"].shape == (1, 1, 32, 128)
