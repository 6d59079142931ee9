"""Upgrades the card in a model file to the current model format.

Fields that are not set here load with the defaults of `ModelCard`. In particular, `split_rule` (format 6) is None, and
the input limits have no damage threshold (format 6) and before format 5 lack further checks; only the training scans
can supply these.
"""

import math
from typing import Any

from thz_jax.migrations.calibration import add_threat_scan_count
from thz_jax.migrations.detector_settings import upgrade_detector_settings

# The minimum margins with which formats 3 to 5 fitted their limits, which they rounded to 4 decimals.
_ASPECT_RATIO_MARGIN = 0.05
_RESOLUTION_MARGIN = 0.4
_ROUNDING_TOLERANCE = 2e-4
_UPSIDE_DOWN_LIMIT = 0.2  # what format 6 fits if no training scan is more typical when flipped


def upgrade_model_card(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns the `fields` of a card in model format `version`, upgraded so that `ModelCard` accepts them."""
    if version < 2:
        fields = {"stored_kernels": "float32"} | fields
    if version < 3:
        calibrations = {mode: add_threat_scan_count(calibration) for mode, calibration in fields["calibration"].items()}
        fields = fields | {"intensity_rule": 1, "calibration": calibrations}
    if version < 6 and fields.get("suitability"):
        fields = fields | {"suitability": _upgrade_input_limits(fields["suitability"], fields["input_hw"])}
    return fields | {"model": upgrade_detector_settings(fields["model"], version)}


def _upgrade_input_limits(fields: dict[str, Any], input_hw: list[int]) -> dict[str, Any]:
    """Adds the checks of format 6 that follow from the stored statistics: on the size, and on the orientation."""
    if framing := fields.get("framing"):
        has_fixed_size = _infer_fixed_size(fields["limits"], framing["size_hw"], input_hw)
        fields = fields | {"framing": framing | {"has_fixed_size": has_fixed_size}}
    if fields.get("layout"):
        fields = fields | {"limits": fields["limits"] | {"upside_down": [_UPSIDE_DOWN_LIMIT]}}
    return fields


def _infer_fixed_size(limits: dict[str, list[float]], median_hw: list[int], input_hw: list[int]) -> bool:
    """Returns whether `limits` are those that training scans of only the size `median_hw` give.

    The limits do not reveal scans with the same aspect ratio that are larger than the input size or the median. A model
    that had some rejects them until `--scan-size` states their size or its statistics are recomputed.
    """
    height, width = median_hw
    resized_height = max(1, round(height * min(input_hw[0] / height, input_hw[1] / width)))
    expected_limits = {
        "wide": _ASPECT_RATIO_MARGIN - math.log(height / width),
        "narrow": _ASPECT_RATIO_MARGIN + math.log(height / width),
        "small": _RESOLUTION_MARGIN + max(0, math.log(resized_height / height)),
    }
    return all(abs(limits[name][0] - expected) <= _ROUNDING_TOLERANCE for name, expected in expected_limits.items())
