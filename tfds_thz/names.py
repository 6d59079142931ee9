"""Parses the subject, view and screening from a scan's file name.

File names leak the ground truth. They are used to split data, to pair views and to break down metrics, and must never
be an input to detection.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

VIEWS = ("front", "back")
_PUBLIC_NAME_PATTERN = re.compile(
    r"(?P<series>[SDT])_(?P<state>[PN])_(?P<subject>[MF]\d+)(?P<items>(?:_[^_]+)*?)_(?P<view>front|back)_\d+"
)
_ROBOFLOW_SUFFIX_PATTERN = re.compile(
    r"(?:_(?:jpe?g|png|bmp|tiff?|webp|gif))?(?:\.rf\.[0-9a-z]+|-rf-[0-9a-f]{32}.*)$", re.IGNORECASE
)
"""The second alternative matches a scan that was exported by Roboflow twice."""
_SEPARATORS = " _-."


@dataclass(frozen=True)
class ScanName:
    """The metadata in a scan's name. A field that the name does not provide is empty.

    The field names are stored in the metadata of prepared datasets.
    """

    subject: str = ""
    view: str = ""
    session: str = ""
    """The id of the screening, which is one pass through the scanner. Its views share it."""
    sitting: str = ""
    """The id of a group of near-duplicate scans: one subject, moments apart, with the same list of items."""
    items: tuple[tuple[str, str], ...] = ()
    """(class name, orientation letter) of each listed item, even if the subject had removed the items."""
    places: tuple[str, ...] = ()
    """The body region of each of `items`."""
    carries: bool | None = None
    """Whether the name or people table marks the subject as a carrier. `ScanRecord.carries` also uses the boxes."""


class ParsedView(NamedTuple):
    """The view keyword in a path, and the remainder of that path."""

    name: str
    """For example "front". Empty if the path contains no view keyword."""
    screening: str
    """The path without its suffix and the view keyword. The views of one screening share it."""


def find_view(path: PurePath, views: Sequence[str] = VIEWS) -> ParsedView:
    """Finds the view keyword in a path.

    Matches `anna_front_01.png`, `19Front.png`, `cy/front.png` and `front/cy.png`, but not `backpack.png`. The last
    keyword wins, so one in the file name takes precedence over one in a directory name.

    Args:
      path: the path of a scan, with its suffix.
      views: the keywords to search for, case-insensitively.
    """
    return _find_view_in_parts([*path.parent.parts, strip_roboflow_suffix(path.stem)], views)


def _find_view_in_parts(parts: Sequence[str], views: Sequence[str] = VIEWS) -> ParsedView:
    for index in reversed(range(len(parts))):
        part = parts[index]
        occurrences = [
            (match.start(), match.end(), view)
            for view in views
            for match in re.finditer(re.escape(view), part, re.IGNORECASE)
            if _is_separate_word(part, match.start(), match.end())
        ]
        if not occurrences:
            continue
        start, end, view = max(occurrences)
        prefix = part[:start].rstrip(_SEPARATORS)
        suffix = part[end:].lstrip(_SEPARATORS)
        remainder = "_".join(filter(None, (prefix, suffix)))
        # A parent directory may repeat the keyword, as in `front/a_front`.
        parents = [directory for directory in parts[:index] if directory.casefold() != view.casefold()]
        return ParsedView(view, PurePath(*parents, remainder, *parts[index + 1 :]).as_posix())
    return ParsedView("", PurePath(*parts).as_posix())


def _is_separate_word(text: str, start: int, end: int) -> bool:
    """Returns True if `text[start:end]` has a word boundary on both sides. A case change, as in `annaFront`, counts."""
    previous_character = text[:start][-1:]
    word = text[start:end]
    following_text = text[end:]
    next_character = following_text[:1]
    joins_previous = (previous_character.islower() and word[0].islower()) or (
        previous_character.isupper() and not word.istitle()
    )
    joins_next = next_character.islower() or (next_character.isupper() and word[-1].isupper())
    return not joins_previous and (not joins_next or following_text.lower().startswith(("view", "side")))


def strip_roboflow_suffix(stem: str) -> str:
    """Returns the stem that a scan had before a Roboflow export. Its augmented copies share that stem."""
    return _ROBOFLOW_SUFFIX_PATTERN.sub("", stem) or stem


def parse_name(image_id: str) -> ScanName:
    """Parses a name of the public dataset in full, and the view and screening from any other name.

    Args:
      image_id: a file stem without suffix, optionally preceded by `/`-separated directories.
    """
    original_id = strip_roboflow_suffix(image_id)
    if public_name := parse_public_name(original_id):
        return public_name
    view, screening = _find_view_in_parts(original_id.split("/"))
    if view:
        return ScanName(view=view, session=screening, sitting=screening)
    return ScanName(sitting=original_id if original_id != image_id else "")


def parse_public_name(image_id: str) -> ScanName | None:
    """Parses a name such as `S_P_F1_CK_F_LA_front_0101000000`. Returns None if it has another form."""
    stem_start = image_id.rfind("/") + 1
    match = _PUBLIC_NAME_PATTERN.fullmatch(image_id, stem_start)
    if not match:
        return None
    item_tokens = match["items"].split("_")[1:]  # class name, orientation and body region of each item
    return ScanName(
        subject=match["subject"],
        view=match["view"],
        session=image_id[: match.start("view")] + image_id[match.end("view") + 1 :],
        sitting=f"{match['series']}_{match['subject']}{match['items']}",
        items=tuple(zip(item_tokens[::3], item_tokens[1::3], strict=False)),
        places=tuple(item_tokens[2::3]),
        carries=match["state"] == "P",
    )
