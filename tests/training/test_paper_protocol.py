"""The papers' configs match the published protocol, and a run follows Algorithm 1."""

import pytest

from tests.training.fakes import get_update_count, make_fake_trainer
from thz_jax.config import load_config, resolve_settings
from thz_jax.training.loop_state import StepSchedule
from thz_jax.training.run_directory import get_result_affecting_fields

MINING_CONFIGS = ["hem", "hem_exchange", "hem_single_class", "hem_control", "hem_keras", "hem_reduced"]
TABLE_CONFIGS = ["retinanet", "retinanet_p2", "hem", "yolov3", "yolov4", "frcnn_ohem"]
PUBLIC_TRAIN_SCAN_COUNT = 2555


def load_settings(name):
    return resolve_settings(load_config(name))


def diff_configs(name, base_name="hem"):
    """Returns the result-affecting fields of the config `name` that differ from those of `base_name`."""
    base_fields = get_result_affecting_fields(load_settings(base_name))
    fields = get_result_affecting_fields(load_settings(name))
    return {field: value for field, value in fields.items() if base_fields[field] != value}


@pytest.mark.parametrize("name", [*MINING_CONFIGS, "retinanet", "retinanet_p2"])
def test_stage_one_trains_on_full_scans_with_early_stopping(name):
    settings = load_settings(name)
    train = settings.train
    model = settings.model
    assert not (settings.augment.crop_size or settings.augment.mosaic)
    assert (train.schedule, train.validate_every, train.keep) == ("constant", 1, "best")
    assert 0 < train.patience < train.epochs
    assert (model.loss, model.alpha_object, model.alpha_background, model.gamma) == ("focal", 1, 0.25, 2)


@pytest.mark.parametrize("name", MINING_CONFIGS)
def test_mining_selects_top_tenth_by_loss_for_twenty_epochs_per_round(name):
    hem = load_settings(name).hem
    assert (hem.ranking.kind, hem.ratio, hem.sample, hem.loops, hem.regions) == ("loss", 0.1, 1, 20, 0)
    assert (hem.patience, hem.start_rule) == (1, 2)
    assert hem.rounds > 1 or name == "hem_reduced"


def test_each_ablation_of_hem_changes_one_factor():
    model = load_settings("hem").model
    assert (model.depth, model.min_level, model.max_level, model.head_width, model.head_depth) == (50, 2, 7, 256, 4)
    assert load_settings("hem").hem.mode == "add"
    assert diff_configs("hem_exchange") == {"hem.mode": "exchange"}
    assert diff_configs("hem_control") == {"hem.mode": "control"}
    assert diff_configs("hem_single_class") == {"data.single_class": True}
    assert diff_configs("retinanet_p2") == {"hem.mode": "off", "hem.rounds": 3}
    assert diff_configs("retinanet", "retinanet_p2") == {"model.min_level": 3}


def test_hem_keras_matches_reference_implementation_defaults():
    settings = load_settings("hem_keras")
    train = settings.train
    model = settings.model
    assert settings.data.input_size == (1333, 507)
    assert settings.augment.model_dump(exclude_defaults=True) == {}
    assert settings.augment.flip == 0.5
    assert (model.input_gamma, model.force_best_anchor, model.min_score) == (1, False, 0.05)
    assert (train.batch_size, train.learning_rate, train.clip_norm) == (1, 1e-5, 0.001)
    assert not (train.warmup_steps or train.weight_decay or train.average_decay)


def test_hem_crops_matches_config_of_published_results():
    settings = load_settings("hem_crops")
    train = settings.train
    augment = settings.augment
    schedule = StepSchedule(settings, PUBLIC_TRAIN_SCAN_COUNT)
    assert (augment.crop_size, augment.object_share, augment.balance) == ((256, 224), 0.6, 0.5)
    assert (train.batch_size, train.learning_rate, train.schedule, train.patience) == (64, 3e-4, "cosine", 0)
    assert (schedule.count_steps(0), schedule.count_steps_after(0)) == (1280, 880)


@pytest.mark.parametrize("name", TABLE_CONFIGS)
def test_compared_detectors_use_imagenet_weights_and_equal_step_budgets(name):
    settings = load_settings(name)
    assert settings.model.pretrained.startswith("timm/")
    assert settings.train.batch_size % 8 == 0
    assert StepSchedule(settings, PUBLIC_TRAIN_SCAN_COUNT).count_steps(0) == 16000
    assert (settings.train.patience, settings.train.validate_every) == (10, 1)


@pytest.mark.parametrize(
    ("start_rule", "expected_ranking_updates", "expected_step", "expected_updates"), [(2, 18, 46, 28), (1, 36, 18, 18)]
)
def test_start_rule_selects_weights_for_mining_and_final_model(
    voc, tmp_path, start_rule, expected_ranking_updates, expected_step, expected_updates
):
    """The val mAP is 1 at step 18 and 0 at every other step."""
    overrides = {"train__patience": 2, "train__validate_every": 1, "hem__rounds": 1, "hem__start_rule": start_rule}
    trainer = make_fake_trainer(voc, tmp_path, is_accurate=lambda step: step == 18, **overrides)
    card, variables = trainer.run()
    assert trainer.ranking_update_counts == [expected_ranking_updates]
    assert (card.step, get_update_count(variables)) == (expected_step, expected_updates)
