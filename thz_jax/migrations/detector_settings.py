"""Upgrades the detector settings that model cards and run configs store."""

from typing import Any

# For each detector kind, the fields that a format added, with the values that reproduce the behaviour before it.
_FIELDS_ADDED_IN_FORMAT_2 = {"compact": {"zoom": 1.0, "skip_rate": 0.0, "class_boxes": False, "class_exponent": 0.2}}
_FIELDS_ADDED_IN_FORMAT_3: dict[str, dict[str, Any]] = {
    "compact": {"backbone": {"kind": "resnet"}},
    "retinanet": {"backbone": {"kind": "resnet"}, "blocks": ()},
}
_FIELDS_ADDED_IN_FORMAT_5 = {"compact": {"bottleneck": False}, "retinanet": {"force_best_anchor": True}}
_FIELDS_ADDED_IN_FORMAT_6 = {"retinanet": {"ignore_outside_anchors": False}}


def upgrade_detector_settings(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns `fields` with the settings that were added after format `version`.

    Args:
      fields: the `model` entry of a model card or of a run's config.json.
      version: the format version of that card or run. Both formats have the same numbering.
    """
    if version < 2:
        fields = _FIELDS_ADDED_IN_FORMAT_2.get(fields["kind"], {}) | fields
    if version < 3:
        fields = _FIELDS_ADDED_IN_FORMAT_3.get(fields["kind"], {}) | fields
    if version < 4:
        fields = {"input_gamma": 1.0} | fields
    if version < 5:
        fields = _FIELDS_ADDED_IN_FORMAT_5.get(fields["kind"], {}) | fields
    if version < 6:
        fields = _FIELDS_ADDED_IN_FORMAT_6.get(fields["kind"], {}) | fields
    if fields["kind"] == "committee":
        fields = fields | {"members": [upgrade_detector_settings(member, version) for member in fields["members"]]}
    return fields


def get_unhashed_detector_fields(fields: dict[str, Any]) -> set[str]:
    """Returns the names in `fields` that a hash of the settings must omit in order to equal that of format 5.

    These are the fields that were added later and have the value that reproduces format 5. Sweeps, which format 5
    introduced, name their directories by such hashes. `kind` is ignored, because a plug-in inherits the fields of the
    settings that it subclasses.

    Args:
      fields: the result of `DetectorSettings.model_dump()`.
    """
    return {
        name
        for added_fields in _FIELDS_ADDED_IN_FORMAT_6.values()
        for name, previous_value in added_fields.items()
        if name in fields and fields[name] == previous_value
    }
