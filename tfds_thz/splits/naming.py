"""Determines each scan's subject, view and screening from its path and the people table."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

from tfds_thz.annotations.image_index import ImageIndex, get_identifying_directories
from tfds_thz.errors import ErrorCollector
from tfds_thz.files.sources import SourceFile
from tfds_thz.migrations.split_rules import get_split_rule_features, parse_legacy_name
from tfds_thz.names import ScanName, parse_name, strip_roboflow_suffix
from tfds_thz.options import SplitRule
from tfds_thz.splits.people import read_people_table


def resolve_scan_names(
    images: ImageIndex, people_table: SourceFile | None, split_rule: SplitRule, errors: ErrorCollector
) -> dict[str, ScanName]:
    """Returns the `ScanName` of each image id. Values in `people_table` override those in the paths."""
    features = get_split_rule_features(split_rule)
    if features.parses_full_paths:
        names = _parse_paths(images.files)
    else:
        names = {image_id: parse_legacy_name(image_id) for image_id in images.files}
    if people_table:
        with errors.collect_errors():
            table_names = read_people_table(people_table, images, names, errors)
            if features.people_table_overrides_sittings:
                # Each person stays in one split anyway, and two people with the same file name need not share one.
                table_names = {
                    image_id: dataclasses.replace(name, sitting="") for image_id, name in table_names.items()
                }
            names |= table_names
    return names


def _parse_paths(files: Mapping[str, SourceFile]) -> dict[str, ScanName]:
    """Pairs views by file name, since they may have been sorted into directories such as `clean` and `gun`.

    If that would give a screening the same view twice, as with `ann/front` and `bo/front`, the full path is used.
    """
    parts_by_id = {
        image_id: (*get_identifying_directories(file.path), strip_roboflow_suffix(file.stem))
        for image_id, file in files.items()
    }
    names_from_path = {parts: parse_name("/".join(parts)) for parts in parts_by_id.values()}
    names_from_stem = {}
    for parts, path_name in names_from_path.items():
        stem = parts[-1]
        stem_name = parse_name(stem)
        if path_name.view and not stem_name.view:  # as in `front/17`
            stem_name = ScanName(view=path_name.view, session=stem, sitting=stem)
        names_from_stem[parts] = stem_name

    view_counts = Counter((name.session, name.view) for name in names_from_stem.values())
    ambiguous_sessions = {session for (session, _view), count in view_counts.items() if count > 1}
    names = {}
    for image_id, parts in parts_by_id.items():
        name = names_from_stem[parts]
        if name.session in ambiguous_sessions:
            name = names_from_path[parts]
        names[image_id] = dataclasses.replace(name, sitting=name.sitting or parse_name(files[image_id].stem).sitting)
    return names
