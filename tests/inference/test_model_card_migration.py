"""The checks of format 6 that a migration derives from the input limits of formats 3 to 5."""

import zipfile
from pathlib import Path

import pytest

from tests.quality.scan_variants import make_scans, resize_scan
from thz_jax.inference.model_file import read_model
from thz_jax.inference.preprocessing import preprocess_image
from thz_jax.migrations.model_card import _upgrade_input_limits
from thz_jax.quality.input_validation import InputValidator

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
SCANS = make_scans(12, seed=1)


@pytest.mark.parametrize(
    ("archive_name", "run_name"),
    [("format_3_run.zip", "compact_3"), ("format_4_run.zip", "compact_4"), ("format_5.zip", "trained_5")],
)
def test_stored_model_checks_size_and_orientation(tmp_path, archive_name, run_name):
    with zipfile.ZipFile(STORED_DIRECTORY / archive_name) as archive:
        card, _ = read_model(Path(archive.extract(f"{run_name}/model.safetensors", tmp_path)))
    validator = card.suitability
    assert preprocess_image(SCANS[0], validator, card.input_hw).cause == ""
    assert "--scan-size=191x96" in preprocess_image(SCANS[0][1:], validator, card.input_hw).cause
    assert validator.run_checks(SCANS[0][::-1], SCANS[0].shape).failed["upside_down"]
    assert validator.damage_threshold is None
    assert "thz calibrate --source" in validator.warning_message


@pytest.mark.parametrize("input_hw", [(192, 96), (96, 48), (256, 256)])
@pytest.mark.parametrize("last_scan_hw", [(192, 96), (191, 96), (192, 100), (48, 24)])
def test_fixed_size_is_inferred_from_limits(input_hw, last_scan_hw):
    validator = InputValidator.from_scans([*SCANS[:3], resize_scan(SCANS[3], *last_scan_hw)], input_hw)
    fields = validator.model_dump(mode="json", exclude={"framing": {"has_fixed_size"}})
    assert _upgrade_input_limits(fields, input_hw)["framing"]["has_fixed_size"] == (last_scan_hw == (192, 96))
