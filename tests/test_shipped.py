from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import thz_jax
from tests.support import reference_iou
from thz_jax.config import load_config, resolve_settings
from thz_jax.inference.ensemble import EnsembleMember, split_ensemble
from thz_jax.inference.model_file import SHIPPED_MODELS, compute_weights_checksum, read_model
from thz_jax.training.initialization import load_initial_weights
from thz_jax.training.loop_state import StepSchedule
from thz_jax.training.settings import read_settings

TRAIN_SCAN_COUNT = 2555
ENSEMBLE_CONFIG_NAMES = ("compact", "compact_small", "compact_resnet")
# The configs that trained the teacher of each shipped network. The stored config of compact_resnet names its teacher
# "shipped", which at that time was the single network of `compact`, and not today's ensemble.
TEACHER_CONFIG_NAMES = {
    "compact": (),
    "compact_small": (),
    "compact_resnet": ("compact",),
    "compact_fast": ENSEMBLE_CONFIG_NAMES,
}


def read_stored_settings(config_name):
    """Reads the settings of the run behind a shipped network. As for any stored run, newer fields are migrated."""
    return read_settings(Path(__file__).parent / "stored" / f"{config_name}_as_shipped.json")


def list_networks(model_name):
    """Returns the detector settings of each network in a shipped model, or in the run "runs/CONFIG_NAME"."""
    if model_name in SHIPPED_MODELS:
        card, variables = read_model(SHIPPED_MODELS[model_name])
        return [member.card.model for member in split_ensemble(EnsembleMember(model_name, card, variables))]
    return [resolve_settings(load_config(model_name.removeprefix("runs/"))).model]


def check_teacher(config_name, settings):
    """Asserts that `settings.train.teacher` is the network from which the shipped network was distilled."""
    teacher_config_names = TEACHER_CONFIG_NAMES[config_name]
    was_distilled = bool(read_stored_settings(config_name).train.teacher)
    assert bool(settings.train.teacher) == bool(teacher_config_names) == was_distilled
    if was_distilled:
        teacher_networks = list_networks(settings.train.teacher)
        assert settings.model not in teacher_networks, "the teacher contains its own student"
        expected_networks = [read_stored_settings(name).model for name in teacher_config_names]
        assert teacher_networks == expected_networks, "the shipped network was distilled from another teacher"


@pytest.mark.parametrize(
    ("model_name", "config_names", "expected_checksum"),
    [
        ("shipped", ENSEMBLE_CONFIG_NAMES, 2476692345),
        ("shipped_fast", ("compact_fast",), 3413765324),
    ],
)
def test_shipped_model_matches_its_configs(model_name, config_names, expected_checksum):
    card, variables = read_model(SHIPPED_MODELS[model_name])
    assert compute_weights_checksum(variables) == expected_checksum, "add the new run's config.json to tests/stored"
    stored_settings = [read_stored_settings(config_name) for config_name in config_names]
    assert list_networks(model_name) == [settings.model for settings in stored_settings]
    assert card.stored_kernels == ("int8" if model_name == "shipped" else stored_settings[0].train.stored_kernels)
    assert card.step == StepSchedule(stored_settings[0], TRAIN_SCAN_COUNT).total_steps
    assert card.suitability.framing.has_fixed_size
    assert card.suitability.warning_message == ""
    assert card.holdout_subjects == ()
    assert 2500 < len(card.trained_on) <= TRAIN_SCAN_COUNT

    # `split_rule` has no effect on the papers' split, nor has `start_rule` if the last checkpoint is kept. The teacher
    # is compared by what its name refers to.
    excluded_fields = {"data": {"split_rule"}, "hem": {"start_rule"}, "train": {"teacher"}}
    for config_name, stored in zip(config_names, stored_settings, strict=True):
        current = resolve_settings(load_config(config_name))
        assert current.model_dump(exclude=excluded_fields) == stored.model_dump(exclude=excluded_fields)
        assert current.train.keep == "last"
        check_teacher(config_name, current)
        assert card.classes == current.data.classes
        assert card.intensity_rule == current.data.intensity_rule


@pytest.mark.parametrize(
    ("teacher", "message"), [("shipped", "contains its own student"), ("runs/compact_small", "another teacher")]
)
def test_teacher_check_rejects_wrong_teacher(teacher, message):
    settings = resolve_settings(load_config("compact_resnet"), {"train.teacher": teacher})
    with pytest.raises(AssertionError, match=message):
        check_teacher("compact_resnet", settings)


def test_shipped_models_are_calibrated_for_every_mode():
    ensemble_card, _ = read_model(SHIPPED_MODELS["shipped"])
    assert ensemble_card.model.weights == (2, 1, 1)
    assert ensemble_card.model.one_pass
    assert set(ensemble_card.calibration) == {"accurate"}
    fast_card, _ = read_model(SHIPPED_MODELS["shipped_fast"])
    assert set(fast_card.calibration) == {"accurate", "fast"}


@pytest.mark.parametrize("model_name", SHIPPED_MODELS)
def test_shipped_model_states_its_rates_for_unseen_people(model_name):
    alarm_rule = thz_jax.load(model_name).alarm_rule
    assert "was trained on the people" in alarm_rule
    assert "unseen people" in alarm_rule


def test_shipped_models_total_under_35_mb():
    assert sum(path.stat().st_size for path in SHIPPED_MODELS.values()) <= 35e6


def draw_person(with_pistol):
    """Draws the surfaces that face the scanner of a person with raised arms, and optionally a metal L on the chest."""
    image = Image.new("L", (335, 880))
    draw = ImageDraw.Draw(image)
    draw.ellipse((118, 250, 218, 520), fill=120)  # the torso; a narrow straight bar would resemble a blade
    draw.line([(168, 150), (168, 260)], fill=180, width=8)
    for side in (-1, 1):
        draw.line([(168 + side * x, y) for x, y in ((25, 295), (140, 180), (70, 70))], fill=200, width=5)
        draw.line([(168 + side * x, y) for x, y in ((20, 500), (60, 700), (80, 880))], fill=190, width=12)
    image = image.filter(ImageFilter.GaussianBlur(4))
    if with_pistol:
        for level, width in ((60, 18), (250, 12), (140, 3)):
            ImageDraw.Draw(image).line([(155, 320), (155, 385), (200, 385)], fill=level, width=width, joint="curve")
    speckle = np.random.default_rng(0).normal(1, 0.05, (880, 335))
    return (np.asarray(image.filter(ImageFilter.GaussianBlur(0.8))) * speckle).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("model_name", SHIPPED_MODELS)
def test_shipped_model_alarms_only_on_drawn_pistol(model_name):
    model = thz_jax.load(model_name, fast=True)
    assert 0.1 < model.operating_point.threshold < 0.9
    alarms = model.detect(draw_person(with_pistol=True)).alarms
    assert [model.card.classes[label] for label in alarms.labels] == ["GA"]
    assert reference_iou(alarms.boxes_xyxy[0], (146, 320, 200, 394)) > 0.6
    assert len(model.detect(draw_person(with_pistol=False)).alarms) == 0

    blank_result = model.detect(np.zeros((500, 300), np.uint8))
    assert len(blank_result.alarms) == 0
    assert blank_result.verdict == "UNSUITABLE"


def test_shipped_model_initializes_fine_tuning_on_other_classes():
    settings = resolve_settings(load_config("compact"), {"train.init_from": "shipped", "data.classes": "knife,gun"})
    initial_weights = load_initial_weights(settings.model.build(2), settings)
    shipped_model = thz_jax.load()
    initial_params = initial_weights.variables["params"]
    shipped_params = shipped_model.variables["params"]["members_0"]
    assert np.array_equal(initial_params["head1"]["kernel"], shipped_params["head1"]["kernel"])
    assert initial_params["out"]["bias"].shape == (5 + 2,)
    for leaf_name in ("kernel", "bias"):  # the first 5 channels are the objectness and the box
        assert np.array_equal(initial_params["out"][leaf_name][..., :5], shipped_params["out"][leaf_name][..., :5])
    assert initial_weights.new_outputs["out/kernel"] == [5, 6]
    assert initial_weights.new_outputs["class_boxes/bias"] == list(range(8))
    assert initial_weights.seen_scans == shipped_model.card.trained_on
