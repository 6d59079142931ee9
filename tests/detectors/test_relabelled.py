import numpy as np

from tests.commands.test_export import SCAN, check_export_matches_model
from tests.detectors.test_ensemble import make_member
from thz_jax.detectors.relabelled import RelabelledSettings, wrap_source_variables
from thz_jax.inference.ensemble import build_ensemble
from thz_jax.inference.model_file import save_model
from thz_jax.training.starting_model import read_trainable_network


def save_relabelled_model(path, card, variables):
    class_map = ((1, 0.5), (0.25, 1), (0, 1), (1, 0.75))
    settings = RelabelledSettings(source=card.model, source_classes=card.classes, class_map=class_map, min_score=0)
    relabelled_card = card.model_copy(update={"model": settings, "classes": ("gun", "other")})
    save_model(path / "model.safetensors", relabelled_card, wrap_source_variables(variables))


def test_export_matches_model(tmp_path):
    source = make_member(input_hw=SCAN.shape)
    save_relabelled_model(tmp_path, source.card, source.variables)
    check_export_matches_model(tmp_path, "onnx", SCAN, tmp_path, atol=1e-4)


def test_relabelled_ensemble_is_fine_tuned_from_its_first_member(tmp_path):
    first = make_member(model_fields={"zoom": 0.5})
    save_relabelled_model(tmp_path, *build_ensemble([first, make_member()]))
    card, variables = read_trainable_network(str(tmp_path))
    assert (card.model, card.classes) == (first.card.model, first.card.classes)
    np.testing.assert_equal(variables, first.variables)
