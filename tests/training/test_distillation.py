import shutil

import jax
import numpy as np
import pytest

from tests.support import make_random_variables
from tfds_thz import InputError
from tfds_thz.synthetic import SIZE_HW, SYNTHETIC_CLASSES
from thz_jax.config import load_config, resolve_settings
from thz_jax.data.dataset import open_dataset
from thz_jax.detectors.compact import CompactSettings, DensePredictions, distillation_loss
from thz_jax.inference.model_file import SHIPPED_MODELS, ModelCard, read_model, save_model
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.teacher import load_teacher
from thz_jax.training.trainer import Trainer

TINY_COMPACT_FIELDS = {"pretrained": "", "blocks": (1, 1, 1), "width": 4, "head_width": 8, "head_depth": 1}
TEACHER_FINGERPRINT = "teacher scan"


@pytest.fixture
def teacher_path(tmp_path):
    """A model that predicts an object of the third class at every point, which contradicts the annotations."""
    settings = CompactSettings(**TINY_COMPACT_FIELDS)
    variables = make_random_variables(settings.build(4))
    variables["params"]["out"] = {
        "kernel": np.zeros((1, 1, 8, 9), np.float32),
        "bias": np.float32([9, 0, 0, 0, 0, 0, 0, 9, 0]),
    }
    card = ModelCard(
        model=settings, classes=SYNTHETIC_CLASSES, input_hw=SIZE_HW, step=1, trained_on=(TEACHER_FINGERPRINT,)
    )
    path = tmp_path / "teacher.safetensors"
    save_model(path, card, variables)
    return path


def make_student_settings(voc, teacher_path, config_name="compact_resnet", extra_overrides=None):
    overrides = {
        "data.source": voc,
        "data.classes": SYNTHETIC_CLASSES,
        "train.teacher": teacher_path,
        "train.batch_size": 4,
        "train.max_steps": 30,
        "train.learning_rate": 0.05,
        "augment.crop_size": (64, 64),
    }
    settings = resolve_settings(load_config(config_name), overrides | (extra_overrides or {}))
    if config_name == "compact_resnet":
        settings = settings.with_overrides(model=TINY_COMPACT_FIELDS)
    return settings


def make_student_trainer(voc, teacher_path, workdir, config_name="compact_resnet", extra_overrides=None):
    settings = make_student_settings(voc, teacher_path, config_name, extra_overrides)
    return Trainer(settings, open_dataset(settings.data), RunDirectory(workdir))


def test_student_learns_teacher_outputs_absent_from_annotations(voc, teacher_path, tmp_path):
    trainer = make_student_trainer(voc, teacher_path, tmp_path / "run")
    trainer.run_until("validate")
    first_losses = trainer.loop_state.history[0].loss_terms
    last_losses = trainer.loop_state.history[-1].loss_terms
    assert set(first_losses) == {"object", "box", "class", "teacher_object", "teacher_box", "teacher_class"}
    assert last_losses["teacher_object"] < first_losses["teacher_object"] / 4
    assert last_losses["teacher_class"] < first_losses["teacher_class"] / 4
    assert TEACHER_FINGERPRINT in trainer.train_fingerprints


def save_checkpoint(trainer, **loop_state_fields):
    record = trainer.loop_state.model_copy(update=loop_state_fields).model_dump(mode="json")
    trainer.run_directory.latest.save(trainer.state, record)


def update_card(model_path, **card_fields):
    card, variables = read_model(model_path)
    save_model(model_path, card.model_copy(update=card_fields), variables)


def test_run_resumes_with_its_copy_of_the_teacher(voc, teacher_path, tmp_path, capsys):
    trainer = make_student_trainer(voc, teacher_path, tmp_path / "run")
    assert trainer.run_directory.teacher_file.read_bytes() == teacher_path.read_bytes()
    save_checkpoint(trainer)
    update_card(teacher_path, step=2)
    assert make_student_trainer(voc, teacher_path, tmp_path / "run").teacher.card.step == 1
    assert "no copy of its teacher" not in capsys.readouterr().err

    trainer.run_directory.teacher_file.unlink()  # as in a run of format 5
    assert make_student_trainer(voc, teacher_path, tmp_path / "run").teacher.card.step == 2
    assert "no copy of its teacher" in capsys.readouterr().err

    teacher_path.unlink()
    moved_path = shutil.move(tmp_path / "run", tmp_path / "moved")
    trainer = make_student_trainer(voc, teacher_path, moved_path)
    assert trainer.teacher.card.step == 2

    save_checkpoint(trainer, next_task="finish")
    trainer.run_directory.teacher_file.unlink()
    assert make_student_trainer(voc, teacher_path, moved_path).teacher is None


def test_run_without_checkpoint_replaces_its_copy_of_the_teacher(voc, teacher_path, tmp_path):
    copy_path = shutil.copy(teacher_path, tmp_path / "copy.safetensors")
    update_card(teacher_path, step=2)
    assert load_teacher(make_student_settings(voc, teacher_path), SIZE_HW, copy_path, is_resumed=False).card.step == 2
    assert load_teacher(make_student_settings(voc, ""), SIZE_HW, copy_path, is_resumed=False) is None
    assert not copy_path.exists()


def test_dropped_shipped_teacher_stays_dropped_after_resume(voc, teacher_path, tmp_path, monkeypatch):
    student_settings = make_student_settings(voc, "").model
    source_path = tmp_path / "source.safetensors"
    source_card = ModelCard(model=student_settings, classes=SYNTHETIC_CLASSES, input_hw=SIZE_HW, step=1, trained_on=())
    save_model(source_path, source_card, make_random_variables(student_settings.build(4)))
    monkeypatch.setitem(SHIPPED_MODELS, "shipped", teacher_path)
    arguments = (voc, "shipped", tmp_path / "run", "compact_resnet", {"train.init_from": source_path})

    update_card(teacher_path, input_hw=(96, 48))
    trainer = make_student_trainer(*arguments)
    assert trainer.teacher is None
    save_checkpoint(trainer)
    update_card(teacher_path, input_hw=SIZE_HW)
    assert make_student_trainer(*arguments).teacher is None


def test_incompatible_teacher_is_rejected(voc, teacher_path, tmp_path):
    with pytest.raises(InputError, match="a retinanet model cannot be distilled from"):
        make_student_trainer(voc, teacher_path, tmp_path, config_name="demo")
    with pytest.raises(InputError, match=r"it requires data.input_size=\(192, 96\)"):
        make_student_trainer(voc, teacher_path, tmp_path, extra_overrides={"data.input_size": (96, 48)})


def test_missing_teacher_error_names_field_and_remedy(voc, tmp_path):
    with pytest.raises(InputError, match=r"(?s)train\.teacher=.*absent.*--config\.train\.teacher=$"):
        make_student_trainer(voc, tmp_path / "absent", tmp_path)


def test_distillation_loss_is_zero_if_student_equals_teacher():
    rng = np.random.default_rng(0)
    class_boxes_xyxy = np.tile(np.float32([0, 0, 9, 9]), (5, 3, 1)) + rng.uniform(size=(5, 3, 4))
    predictions = DensePredictions(
        rng.normal(size=5), class_boxes_xyxy[:, 0], rng.normal(size=(5, 3)), class_boxes_xyxy
    )
    losses = jax.jit(distillation_loss)(predictions, predictions)
    assert list(losses.values()) == pytest.approx([0, 0, 0], abs=1e-5)


def test_distillation_loss_is_forward_kl_divergence():
    """The loss is KL(teacher ‖ student), not KL(student ‖ teacher)."""

    def make_predictions(objectness, class_probabilities):
        class_boxes_xyxy = np.float32([[[0, 0, 9, 9]] * 2])
        objectness_logits = np.log(np.float32([objectness / (1 - objectness)]))
        class_logits = np.log(np.float32([class_probabilities]))
        return DensePredictions(objectness_logits, class_boxes_xyxy[:, 0], class_logits, class_boxes_xyxy)

    student = make_predictions(0.5, [0.4, 0.6])
    teacher = make_predictions(0.9, [0.99, 0.01])
    losses = jax.jit(distillation_loss)(student, teacher)
    objectness_kl = 0.9 * np.log(0.9 / 0.5) + 0.1 * np.log(0.1 / 0.5)
    class_kl = 0.99 * np.log(0.99 / 0.4) + 0.01 * np.log(0.01 / 0.6)
    assert losses["teacher_object"] == pytest.approx(4 / 3 * objectness_kl, rel=1e-4)
    assert losses["teacher_class"] == pytest.approx(4 / 6 * 0.9**2 * class_kl, rel=1e-4)
