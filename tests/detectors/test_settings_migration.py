from thz_jax.detectors.compact import CompactSettings
from thz_jax.detectors.ensemble import EnsembleSettings
from thz_jax.detectors.retinanet import RetinaNetSettings
from thz_jax.migrations.detector_settings import get_unhashed_detector_fields, upgrade_detector_settings


def test_format_5_retinanet_trains_on_outside_anchors_alone_and_as_ensemble_member():
    stored_fields = RetinaNetSettings().model_dump(mode="json", exclude={"ignore_outside_anchors"})
    expected = stored_fields | {"ignore_outside_anchors": False}
    assert upgrade_detector_settings(stored_fields, version=5) == expected

    compact_fields = CompactSettings().model_dump(mode="json")
    ensemble_fields = {"kind": "committee", "members": [stored_fields, compact_fields], "weights": [1, 1]}
    upgraded_fields = upgrade_detector_settings(ensemble_fields, version=5)
    assert upgraded_fields["members"] == [expected, compact_fields]
    assert EnsembleSettings.model_validate(upgraded_fields).members == (RetinaNetSettings(), CompactSettings())


def test_added_field_is_unhashed_only_at_its_previous_value():
    assert get_unhashed_detector_fields(RetinaNetSettings().model_dump()) == {"ignore_outside_anchors"}
    assert get_unhashed_detector_fields(RetinaNetSettings(ignore_outside_anchors=True).model_dump()) == set()
    assert get_unhashed_detector_fields(CompactSettings().model_dump()) == set()
