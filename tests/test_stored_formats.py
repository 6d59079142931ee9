"""Backward compatibility: models, runs and datasets that earlier releases stored."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from pydantic import BaseModel

import thz_jax
from tfds_thz.files.csv_io import read_csv
from thz_jax import train
from thz_jax.data.dataset import open_dataset
from thz_jax.inference.model_file import read_model
from thz_jax.screening.log import ScreeningLog
from thz_jax.training.run_directory import RunDirectory, get_result_affecting_fields
from thz_jax.training.settings import Settings, read_settings
from thz_jax.training.trainer import Trainer

RUN_VERSIONS = {"compact": 1, "compact_2": 2, "compact_3": 3, "compact_4": 4}
FORMAT_5_MODELS = ("compact_5", "retinanet_5", "yolov3_5", "yolov4_5", "faster_rcnn_5", "trained_5", "committee_5")
MODEL_VERSIONS = {
    **RUN_VERSIONS,
    **{"retinanet": 1, "yolov3": 2, "yolov4": 2, "faster_rcnn": 2},
    **dict.fromkeys(FORMAT_5_MODELS, 5),
}


@pytest.fixture
def stored(tmp_path):
    """A directory with the contents of all archives in tests/stored."""
    for archive in (Path(__file__).parent / "stored").glob("*.zip"):
        shutil.unpack_archive(archive, tmp_path)
    return tmp_path


def read_settings_without_migration(run_path):
    """Returns what the run's config file resolves to in this release: newer fields have their current defaults."""
    fields = json.loads((run_path / "config.json").read_text())
    fields.pop("format_version", None)
    return Settings.model_validate(fields)


@pytest.mark.parametrize(("name", "version"), MODEL_VERSIONS.items())
def test_stored_model_reproduces_its_detections(stored, name, version):
    model = thz_jax.load(stored / name, precision="float32")
    expected = np.array(json.loads((stored / f"{name}.json").read_text()))
    detections = model.detect(stored / "scan.png").take(slice(3))
    assert model.card.format_version == version
    assert detections.labels.tolist() == expected[:, 0].tolist()
    np.testing.assert_allclose(detections.scores, expected[:, 1], atol=1e-5)
    np.testing.assert_allclose(detections.boxes_xyxy, expected[:, 2:], atol=0.02)


@pytest.mark.parametrize("name", ["compact", "compact_3", "compact_4", "retinanet", "yolov3", "yolov4", "faster_rcnn"])
def test_migration_sets_every_model_field(stored, name):
    card = thz_jax.load(stored / name).card
    assert card.model.model_fields_set == set(type(card.model).model_fields)


@pytest.mark.parametrize("name", RUN_VERSIONS)
def test_migration_sets_every_config_field(stored, name):
    settings = read_settings(stored / name / "config.json")
    for group in (settings, *(value for _, value in settings if isinstance(value, BaseModel))):
        assert group.model_fields_set == set(type(group).model_fields)


def test_prepared_dataset_opens_without_its_download(stored):
    (example,) = tfds.data_source("thz", split="test", data_dir=stored / "tfds")
    assert example["image"].ravel().tolist() == list(range(200))
    assert example["objects"]["label"] == [4]
    assert np.ravel(example["objects"]["box_xyxy"]).tolist() == [2, 4, 10, 20]


@pytest.mark.parametrize("name", ["compact", "compact_2", "compact_3"])
def test_stored_run_resumes_from_its_config_json(stored, voc, name):
    run_path = stored / name
    expected_history = read_csv(run_path / "history.csv")
    shutil.rmtree(max((run_path / "checkpoints/latest").iterdir()))
    train.main([f"--config={run_path / 'config.json'}", f"--config.data.source={voc}"])
    history = read_csv(run_path / "history.csv")
    assert history[:-1] == expected_history[:-1]
    assert float(history[-1]["val_map"]) == pytest.approx(float(expected_history[-1]["val_map"]))
    assert json.loads((run_path / "run.json").read_text())["format_version"] == 6
    card = thz_jax.load(run_path).card
    assert card.format_version == 6
    assert card.split_rule == read_settings(run_path / "config.json").data.split_rule


@pytest.mark.parametrize("name", RUN_VERSIONS)
def test_config_without_newer_fields_still_matches_its_run(stored, name):
    run_path = stored / name
    settings = RunDirectory(run_path).inherit_settings(read_settings_without_migration(run_path))
    assert get_result_affecting_fields(settings) == get_result_affecting_fields(read_settings(run_path / "config.json"))


def test_finished_run_without_checkpoints_still_matches_its_config(stored):
    """Cross-validation and sweeps check their finished runs in this way."""
    run_path = stored / "compact_3"
    shutil.rmtree(run_path / "checkpoints")
    settings = RunDirectory(run_path).inherit_settings(read_settings_without_migration(run_path), is_finished=True)
    assert settings == read_settings(run_path / "config.json")
    assert settings.hem.start_rule == 1


def test_format_3_fine_tuning_run_keeps_unreduced_learning_rate(stored):
    config_path = stored / "compact_3/config.json"
    fields = json.loads(config_path.read_text())
    fields["train"]["init_from"] = "shipped"
    config_path.write_text(json.dumps(fields))
    settings = read_settings(config_path).with_overrides(train={"full_rate_objects": 1000})
    inherited_settings = RunDirectory(config_path.parent).inherit_settings(settings)
    assert inherited_settings.train.scale_learning_rate(10).learning_rate == 0.02


def test_resumed_format_4_run_reproduces_its_weights(stored, voc):
    """Covers the optimizer's state, the EMA, and the reduced learning rate that format 4 also used for new classes."""
    run_path = stored / "compact_4"
    _, expected_variables = read_model(run_path / "model.safetensors")
    shutil.rmtree(max((run_path / "checkpoints/latest").iterdir()))  # from step 30 back to step 27
    settings = read_settings(run_path / "config.json").with_overrides(data={"source": str(voc)})
    dataset = open_dataset(settings.data)
    with RunDirectory(run_path).open_locked(settings, dataset) as run_directory:
        trainer = Trainer(settings, dataset, run_directory)
        assert trainer.loop_state.step == 27
        trainer.run_until("validate")
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5),
        trainer.state.inference_variables,
        expected_variables,
    )


def test_interrupted_format_5_run_ends_like_the_uninterrupted_run(stored, voc):
    run_path = stored / "interrupted_5"
    assert read_csv(run_path / "history.csv")[-1]["step"] == "82"
    train.main([f"--config={run_path / 'config.json'}", f"--config.data.source={voc}"])
    history = read_csv(run_path / "history.csv")
    expected_history = read_csv(stored / "interrupted_5_history.csv")
    assert [row["step"] for row in history] == [row["step"] for row in expected_history]
    losses = [float(row["loss"]) for row in history]
    assert losses == pytest.approx([float(row["loss"]) for row in expected_history], rel=1e-3)


def test_format_1_log_exports_the_same_csv(stored):
    with ScreeningLog(stored / "log_1.sqlite") as log:
        assert "".join(log.iter_csv_chunks()).encode() == (stored / "log_1.csv").read_bytes()
