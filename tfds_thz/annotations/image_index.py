"""Assigns ids to images, and resolves the image paths in annotation files, split lists and people tables.

Each tool writes such paths differently, so they are matched by their trailing components.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.sources import SourceFile, normalize_scan_id
from tfds_thz.scans.images import is_image

_GENERIC_DIRECTORIES = {"images", "jpegimages", "labels", "annotations", "imagesets", ".."}
"""Directory names that indicate a file type, and so do not help to identify a scan."""
_SPLIT_NAME_PATTERN = re.compile(
    r"(?:obj_)?(?:(?P<train>train)(?:ing)?|(?P<val>val)(?:id|idation)?|(?P<test>test)(?:ing)?)(?:\d{4}|_data|_?set)?"
)
_PathParts = tuple[str, ...]


def parse_split_name(name: str) -> str | None:
    """Returns the split that a name such as `Valid`, `train2017` or `obj_train_data` denotes, or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name.lower())
    if not match:
        return None
    return match["train"] or match["val"] or match["test"]


def parse_path(text: str) -> PurePosixPath:
    """Parses a POSIX or Windows path. A backslash that escapes a non-UTF-8 byte of a name is not a separator."""
    return PurePosixPath(re.sub(r"\\(?!udc[89a-f][0-9a-f])", "/", normalize_scan_id(text)))


def get_identifying_directories(path: PurePosixPath) -> _PathParts:
    """Returns the normalized parent directories of `path`, without generic ones such as `images`."""
    return tuple(normalize_scan_id(part) for part in path.parent.parts if part.lower() not in _GENERIC_DIRECTORIES)


class ImageIndex:
    """The images of a source, by id.

    An image's id is its file stem. Images that share a stem are prefixed with as many parent directories as are needed
    to make all ids unique.

    Attributes:
      files: the file of each image id.
    """

    def __init__(self, files: Sequence[SourceFile]) -> None:
        files_by_parts: dict[_PathParts, list[SourceFile]] = defaultdict(list)
        for file in files:
            files_by_parts[(*get_identifying_directories(file.path), file.stem)].append(file)
        self._colliding_groups = [group for group in files_by_parts.values() if len(group) > 1]

        stem_counts = Counter(parts[-1] for parts in files_by_parts)
        ambiguous_parts = [parts for parts in files_by_parts if stem_counts[parts[-1]] > 1]
        depth = 1
        while len({parts[-depth:] for parts in ambiguous_parts}) < len(ambiguous_parts):
            depth += 1

        self.files: dict[str, SourceFile] = {}
        self._ids_by_trailing_parts: dict[_PathParts, list[str]] = defaultdict(list)
        for parts, group in files_by_parts.items():
            stem = parts[-1]
            image_id = "/".join(parts[-depth:]) if stem_counts[stem] > 1 else stem
            self.files[image_id] = group[0]
            for start in range(len(parts)):
                self._ids_by_trailing_parts[parts[start:]].append(image_id)

    def check_unique_ids(self, errors: ErrorCollector) -> None:
        """Adds an error for each group of files that would get the same id, such as `a.png` and `a.jpg`."""
        for group in self._colliding_groups:
            errors.add_error(f"{' and '.join(str(file.path) for file in group)} have the same stem")

    def find_candidates(self, path: PurePosixPath) -> list[str]:
        """Returns the ids of the images that share the most trailing components with `path`. Its suffix is optional."""
        name = normalize_scan_id(path.name)
        if (name,) not in self._ids_by_trailing_parts and (is_image(path) or path.suffix.lower() in (".xml", ".txt")):
            name = normalize_scan_id(path.stem)
        parts = (*get_identifying_directories(path), name)
        for start in range(len(parts)):
            if image_ids := self._ids_by_trailing_parts.get(parts[start:]):
                return image_ids
        return []

    def resolve_path(self, path: PurePosixPath, referenced_in: PurePosixPath) -> str | None:
        """Returns the id of the image that `path` refers to, or None if there is no such image.

        Args:
          path: the reference to an image.
          referenced_in: the file that contains the reference. Its path breaks ties between candidates.

        Raises:
          InputError: if the reference is ambiguous.
        """
        candidates = self.find_candidates(path)
        if len(candidates) > 1:
            candidates = self._select_closest_candidates(candidates, path, referenced_in)
        if len(candidates) > 1:
            first_path = self.files[candidates[0]].path
            second_path = self.files[candidates[1]].path
            raise InputError(f"{referenced_in}: {path} may be {first_path} or {second_path}; include its directory")
        return candidates[0] if candidates else None

    def _select_closest_candidates(
        self, candidates: Sequence[str], path: PurePosixPath, referenced_in: PurePosixPath
    ) -> list[str]:
        """Returns the candidates whose directory names differ least from those of the reference and its file."""
        last_stem_token = referenced_in.stem.split("_")[-1]  # the split in `instances_train.json`
        context_tokens = _normalize_tokens(
            [*get_identifying_directories(referenced_in), *get_identifying_directories(path), last_stem_token]
        )
        distances = {
            image_id: len(context_tokens ^ _normalize_tokens(get_identifying_directories(self.files[image_id].path)))
            for image_id in candidates
        }
        min_distance = min(distances.values())
        return [image_id for image_id in candidates if distances[image_id] == min_distance]


def _normalize_tokens(tokens: Iterable[str]) -> set[str]:
    """Returns the set of `tokens`, with each spelling of a split replaced by its canonical name."""
    return {parse_split_name(token) or token for token in tokens}


def index_numeric_ids(image_ids: Iterable[str]) -> dict[int, str]:
    """Maps the value of each numeric id, such as `0005`, to that id. Ids that share a value are omitted."""
    numeric_ids = [(int(image_id), image_id) for image_id in image_ids if image_id.isdecimal()]
    value_counts = Counter(value for value, _ in numeric_ids)
    return {value: image_id for value, image_id in numeric_ids if value_counts[value] == 1}
