"""Class names: their mapping to labels, and their display form."""

from collections.abc import Sequence

from tfds_thz.errors import InputError

CLASSES = ("GA", "KK", "SS", "MD", "CK", "WB", "KC", "CP", "CL", "LW", "UN")
"""The classes of the public dataset, in label order."""
PERSON_NAME = "HUMAN"
PERSON_LABEL = -1
"""The label of a `HUMAN` box, which encloses the person and is not a detection class."""

_PUBLIC_CLASS_DESCRIPTIONS = {
    "GA": "gun",
    "KK": "kitchen knife",
    "SS": "scissors",
    "MD": "metal dagger",
    "CK": "ceramic knife",
    "WB": "water bottle",
    "KC": "key chain",
    "CP": "cell phone",
    "CL": "cigarette lighter",
    "LW": "leather wallet",
    "UN": "unknown object",
}


def normalize_name(name: str) -> str:
    """Returns the form in which names are compared: case-folded, stripped, and with whitespace collapsed."""
    return " ".join(name.split()).casefold()


def build_label_map(classes: Sequence[str]) -> dict[str, int]:
    """Maps each accepted name, normalized, to its index in `classes` or to `PERSON_LABEL`.

    Raises:
      InputError: if `classes` is a string, is empty, or contains a duplicate or blank name.
    """
    label_map = {normalize_name(name): label for label, name in enumerate(classes)}
    if isinstance(classes, str) or not label_map or len(label_map) < len(classes) or "" in label_map:
        raise InputError(f"classes must be a list of distinct, non-empty names, not {classes!r}")
    if "un" in label_map:
        label_map.setdefault("unknown", label_map["un"])
    label_map.setdefault(normalize_name(PERSON_NAME), PERSON_LABEL)
    return label_map


def get_display_names(classes: Sequence[str]) -> tuple[str, ...]:
    """Returns names such as "ceramic knife (CK)" if all of `classes` belong to the public dataset.

    Otherwise the names are returned unchanged, since a custom class list may use the same codes for other objects.
    """
    if _PUBLIC_CLASS_DESCRIPTIONS.keys() >= set(classes):
        return tuple(f"{_PUBLIC_CLASS_DESCRIPTIONS[name]} ({name})" for name in classes)
    return tuple(classes)
