"""The generic body outline of the operator's screen, and the names of its regions.

The outline is oriented as a camera sees a person, like the public scans: the person's left is on the right of the front
view, and on the left of the back view. Coordinates are in pixels of `OUTLINE_WH`.
"""

import math
from typing import NamedTuple

from thz_jax.inference.drawing import OUTLINE_WH, generate_body_circles
from thz_jax.screening.records import Box, ViewRecord


class _Region(NamedTuple):
    """A horizontal band of the outline, from the end of the previous band down to `max_y`."""

    max_y: float
    front_name: str
    back_name: str


_OUTLINE_WIDTH_PX = OUTLINE_WH[0]
_MIDLINE_HALF_WIDTH_PX = 14  # a box centre this close to the midline is on neither side
# The arms are raised, so a point above the shoulders and outside the head is on an arm.
_HEAD_HALF_WIDTH_PX = 50
_SHOULDERS_Y = 295
_ARM_REGIONS = (
    _Region(85, "hand", "hand"),
    _Region(190, "forearm", "forearm"),
    _Region(math.inf, "upper arm", "upper arm"),
)
_TRUNK_AND_LEG_REGIONS = (
    _Region(280, "head or neck", "head or neck"),
    _Region(385, "chest", "upper back"),
    _Region(450, "belly", "lower back"),
    _Region(505, "waist", "waist"),
    _Region(545, "hip", "buttock"),
    _Region(590, "thigh", "buttock"),
    _Region(685, "thigh", "thigh"),
    _Region(830, "lower leg", "lower leg"),
    _Region(math.inf, "foot", "foot"),
)
_UNPAIRED_REGION_NAMES = {"head or neck", "chest", "upper back", "belly", "lower back", "waist"}


def get_body_region_name(view_name: str, outline_xyxy: Box) -> str:
    """Returns the body region at the centre of a box on the outline, such as "left thigh".

    Left and right are the person's own. Returns "" unless `view_name` is "front" or "back".
    """
    if view_name not in ("front", "back"):
        return ""
    is_front = view_name == "front"
    left, top, right, bottom = outline_xyxy
    midline_offset = (left + right - _OUTLINE_WIDTH_PX) / 2
    centre_y = (top + bottom) / 2
    is_on_arm = centre_y < _SHOULDERS_Y and abs(midline_offset) > _HEAD_HALF_WIDTH_PX
    regions = _ARM_REGIONS if is_on_arm else _TRUNK_AND_LEG_REGIONS
    region = next(region for region in regions if centre_y < region.max_y)
    name = region.front_name if is_front else region.back_name
    if abs(midline_offset) < _MIDLINE_HALF_WIDTH_PX:
        return f"{name}, middle"
    side = "left" if (midline_offset > 0) == is_front else "right"
    return f"{name}, {side} side" if name in _UNPAIRED_REGION_NAMES else f"{side} {name}"


def flip_outline_boxes(view: ViewRecord) -> ViewRecord:
    """Returns `view` with each alarm's `outline_xyxy` flipped horizontally. `box_xyxy` is unchanged."""
    alarms = []
    for alarm in view.alarms:
        left, top, right, bottom = alarm.outline_xyxy
        flipped_xyxy = (_OUTLINE_WIDTH_PX - right, top, _OUTLINE_WIDTH_PX - left, bottom)
        alarms.append(alarm.model_copy(update={"outline_xyxy": flipped_xyxy}))
    return view.model_copy(update={"alarms": tuple(alarms)})


def build_body_svg_path() -> str:
    """Returns the `d` attribute of an SVG path that draws the outline.

    It is a single path, because the antialiased edges of separate circles would accumulate to a jagged edge.
    """
    return "".join(
        f"M{x - radius:.1f} {y:.1f}a{radius:.1f} {radius:.1f} 0 1 0 0-.01z" for x, y, radius in generate_body_circles()
    )
