import shutil

import jax
import numpy as np
import pytest

import thz_jax
from tests.support import make_tiny_settings
from tfds_thz import InputError
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.inference.model_file import read_model, save_model
from thz_jax.training.initialization import load_initial_weights
from thz_jax.training.monitor import warn_about_rare_classes
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.settings import TrainSettings, read_settings
from thz_jax.training.teacher import load_teacher
from thz_jax.training.trainer import Trainer

PUBLIC_SCAN_HW = (880, 335)


@pytest.mark.parametrize(
    ("overrides", "object_count", "expected_rate"),
    [
        ({}, 10, 1e-4),
        ({}, 500, 1e-3),
        ({}, 5000, 2e-3),
        ({"learning_rate": 1e-5}, 10, 1e-5),
        ({"full_rate_objects": 0}, 10, 2e-3),
        ({"init_from": ""}, 10, 2e-3),
    ],
)
def test_small_dataset_reduces_learning_rate(overrides, object_count, expected_rate):
    settings = TrainSettings(**{"learning_rate": 2e-3, "init_from": "shipped", **overrides})
    assert settings.scale_learning_rate(object_count).learning_rate == pytest.approx(expected_rate)


@pytest.mark.parametrize(("classes", "source_labels"), [("GA,KK,SS,CP", [0, 1, 2, 3]), ("cp,new,GA", [3, None, 0])])
def test_output_columns_are_matched_by_class_name(run, voc, classes, source_labels):
    settings = make_tiny_settings(voc, train__init_from=run, data__classes=classes)
    source_model = thz_jax.load(run)
    class_count = len(source_labels)
    initial_weights = load_initial_weights(settings.model.build(class_count), settings)
    head = initial_weights.variables["params"]["class_head"]
    source_head = source_model.variables["params"]["class_head"]
    assert np.array_equal(head["conv0"]["kernel"], source_head["conv0"]["kernel"])
    source_kernel = source_head["out"]["kernel"].reshape(-1, 4)
    expected = [source_kernel.mean(axis=1) if label is None else source_kernel[:, label] for label in source_labels]
    np.testing.assert_allclose(head["out"]["kernel"].reshape(-1, class_count).T, expected, atol=1e-7)
    assert initial_weights.seen_scans == source_model.card.trained_on
    assert len(initial_weights.seen_scans) == 36
    assert bool(initial_weights.new_outputs) == (None in source_labels)


def test_only_new_class_uses_full_learning_rate_before_and_after_resume(run, voc, tmp_path, monkeypatch):
    card, variables = read_model(run / "model.safetensors")
    source_path = tmp_path / "source" / "model.safetensors"
    source_settings = card.model.model_copy(update={"input_gamma": 0.5})
    source_card = card.model_copy(update={"classes": ("GA", "other", "SS", "CP"), "model": source_settings})
    save_model(source_path, source_card, variables)
    settings = make_tiny_settings(voc, train__init_from=source_path, train__warmup_steps=0)
    dataset = open_dataset(settings.data)
    optimizers = []
    monkeypatch.setattr(
        "thz_jax.training.trainer.make_train_step", lambda detector, optimizer, *_, **__: optimizers.append(optimizer)
    )

    def assert_learning_rates(new_class_rate, other_rate):
        """The magnitude of Adam's first update equals the learning rate."""
        optimizer = optimizers[-1]
        params = {"class_head": variables["params"]["class_head"]}
        gradients = jax.tree.map(np.ones_like, params)
        updates, _ = jax.jit(lambda params: optimizer.update(gradients, optimizer.init(params), params))(params)
        expected_rates = [other_rate, new_class_rate, other_rate, other_rate]
        for update in updates["class_head"]["out"].values():
            np.testing.assert_allclose(-update.reshape(-1, 4).mean(axis=0), expected_rates, rtol=1e-3)
        np.testing.assert_allclose(-updates["class_head"]["conv0"]["kernel"], other_rate, rtol=1e-3)

    reduced_rate = 0.01 * sum(len(record.labels) for record in dataset.get_split("train")) / 1000
    with RunDirectory(tmp_path / "run").open_locked(settings, dataset) as run_directory:
        trainer = Trainer(settings, dataset, RunDirectory(run_directory.path))
    assert trainer.settings.model == source_settings
    assert read_settings(run_directory.config_file).model == source_settings
    assert trainer.learning_rates.max() == pytest.approx(reduced_rate)
    assert_learning_rates(0.01, reduced_rate)

    shutil.rmtree(source_path.parent)
    # Format 4 did not store `new_outputs`.
    for excluded_fields, new_class_rate in ((set(), 0.01), ({"new_outputs"}, reduced_rate)):
        run_directory.latest.save(trainer.state, trainer.loop_state.model_dump(mode="json", exclude=excluded_fields))
        Trainer(settings, dataset, RunDirectory(run_directory.path))
        assert_learning_rates(new_class_rate, reduced_rate)


def test_source_model_with_different_backbone_replaces_model_settings(tmp_path):
    settings = resolve_settings(load_config("compact"), {"train.init_from": "shipped_fast"})
    inherited = RunDirectory(tmp_path).inherit_settings(settings).model
    assert inherited == thz_jax.load(fast=True).card.model != settings.model


def test_input_gamma_is_inherited_from_source_model(tmp_path):
    overrides = {"train.init_from": "shipped_fast", "model.input_gamma": 0.9, "model.zoom": 0.5}
    settings = resolve_settings(load_config("compact_fast"), overrides)
    source = thz_jax.load(fast=True).card.model
    inherited = RunDirectory(tmp_path).inherit_settings(settings).model
    assert inherited.input_gamma == source.input_gamma != settings.model.input_gamma
    assert inherited.zoom == settings.model.zoom != source.zoom


def test_fine_tuning_on_custom_data_skips_shipped_teacher(tmp_path, capsys):
    copy_path = tmp_path / "teacher.safetensors"

    def load_new_teacher(settings, input_hw=PUBLIC_SCAN_HW):
        return load_teacher(settings, input_hw, copy_path, is_resumed=False)

    settings = resolve_settings(load_config("compact_fast"), {"train.teacher": "shipped"})
    custom_settings = settings.with_overrides(data={"classes": ("knife", "gun")})
    fine_tuning = {"init_from": "shipped_fast"}
    assert load_new_teacher(custom_settings.with_overrides(train=fine_tuning)) is None
    assert "without distillation: the config sets train.teacher=shipped, which requires data" in capsys.readouterr().err
    assert load_new_teacher(settings.with_overrides(train=fine_tuning), input_hw=(192, 96)) is None
    with pytest.raises(InputError, match=r"it requires data.classes=.*--config.train.teacher=$"):
        load_new_teacher(custom_settings)
    assert not copy_path.exists()
    assert load_new_teacher(settings.with_overrides(train=fine_tuning)).card.classes == settings.data.classes


def test_warning_lists_rare_classes(voc, capsys):
    dataset = open_dataset(make_tiny_settings(voc).data)

    def list_rare_classes(split, min_count):
        counts = np.bincount(np.concatenate([record.labels for record in dataset.get_split(split)]), minlength=4)
        return [f"{name} ({count})" for name, count in zip(dataset.classes, counts, strict=True) if count < min_count]

    rare_in_train = list_rare_classes("train", 10)
    rare_in_val = list_rare_classes("val", 5)
    assert 1 < len(rare_in_train) < 4 and rare_in_val
    capsys.readouterr()
    warn_about_rare_classes(dataset, known_classes=[rare_in_train[0].split()[0]])
    train_warning, val_warning = capsys.readouterr().err.splitlines()
    assert train_warning.endswith(f"learn these classes reliably (fewer than 10): {', '.join(rare_in_train[1:])}.")
    assert val_warning.endswith(f"evaluate these classes reliably (fewer than 5): {', '.join(rare_in_val)}.")


def test_layer_without_class_columns_is_reinitialized_with_full_learning_rate(run, voc, monkeypatch):
    settings = make_tiny_settings(voc, train__init_from=run, data__classes="a,b,c,d")
    monkeypatch.setattr(type(settings.model), "class_columns", lambda self, count: {})
    initial_weights = load_initial_weights(settings.model.build(4), settings)
    head = initial_weights.variables["params"]["class_head"]
    source_head = thz_jax.load(run).variables["params"]["class_head"]
    assert np.array_equal(head["conv0"]["kernel"], source_head["conv0"]["kernel"])
    assert np.ptp(head["out"]["bias"]) == 0
    assert initial_weights.new_outputs["class_head/out/kernel"] == list(range(len(source_head["out"]["bias"])))
