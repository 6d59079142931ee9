"""Matches annotations to images, and reports unannotated images and orphaned annotations."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tfds_thz.annotations.image_index import ImageIndex, parse_path
from tfds_thz.annotations.raw import ImageAnnotations, SourceAnnotations
from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.sources import SourceFile
from tfds_thz.limits import MAX_LIST_BYTES

_STRUCTURED_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".csv", ".tsv")
_TOKEN_PATTERN = re.compile(r"""[^\s"'/\\,;<>=]+""")
_UNICODE_ESCAPE_PATTERN = re.compile(r"\\u([0-9a-fA-F]{4})")
_UNSUPPORTED_FORMAT_SIGNATURES = {
    b"<annotations>": "CVAT's native XML",
    b'"from_name"': "Label Studio's native JSON",
    b'"shape_type"': "LabelMe's JSON",
    b'"shape_attributes"': "the VGG Image Annotator's JSON",
}
"""Maps a substring that is specific to an unsupported format to the name of that format."""


def match_annotations(
    annotations: SourceAnnotations, images: ImageIndex, errors: ErrorCollector
) -> tuple[dict[str, ImageAnnotations], list[ImageAnnotations]]:
    """Returns the annotations of each annotated image by id, and the orphans, whose image does not exist."""
    annotations_by_id: dict[str, ImageAnnotations] = {}
    orphans = []
    for entry in annotations.images:
        with errors.collect_errors():
            image_id = images.resolve_path(entry.image_path, entry.annotation_path)
            if not image_id:
                orphans.append(entry)
                continue
            previous = annotations_by_id.setdefault(image_id, entry)
            if previous is not entry and not _is_consistent_duplicate(previous, entry):
                raise InputError(
                    f"{images.files[image_id].path} is annotated twice: "
                    f"in {previous.annotation_path} and {entry.annotation_path}"
                )
            if entry.split:  # a file of all images may exist next to the per-split files
                annotations_by_id[image_id] = entry
    return annotations_by_id, orphans


def _is_consistent_duplicate(first: ImageAnnotations, second: ImageAnnotations) -> bool:
    """Returns True if both entries have the same image path and objects, and their splits do not conflict."""
    first_objects = [(annotation.class_name, annotation.box_xyxy) for annotation in first.objects]
    second_objects = [(annotation.class_name, annotation.box_xyxy) for annotation in second.objects]
    splits = {first.split, second.split} - {None}
    return first.image_path == second.image_path and len(splits) < 2 and first_objects == second_objects


def report_orphans(orphans: Sequence[ImageAnnotations], matched_count: int, errors: ErrorCollector) -> None:
    """Reports annotations without an image: as notes if there are few, otherwise as errors.

    A few orphans result from deleted scans. Many indicate that images are missing or named differently. Call this
    function last: if there are other errors, even one orphan is an error, since it may be their cause.

    Args:
      orphans: the annotations whose image does not exist.
      matched_count: the number of images that have annotations.
      errors: receives the notes or errors.
    """
    max_orphan_count = max(1, matched_count // 20) if matched_count >= 3 else 0
    are_tolerated = len(orphans) <= max_orphan_count and not errors.messages
    for orphan in orphans:
        message = f"{orphan.annotation_path}: has no image"
        if orphan.annotation_path.stem != orphan.image_path.name:
            message += f" {orphan.image_path}"
        if are_tolerated:
            errors.notes.append(f"{message}, so its annotations are ignored")
        else:
            errors.add_error(message)


def check_unannotated_images(
    annotations: SourceAnnotations,
    annotations_by_id: Mapping[str, ImageAnnotations],
    images: ImageIndex,
    unused_files: Sequence[SourceFile],
    unannotated_is_clean: bool,
    errors: ErrorCollector,
) -> None:
    """Adds an error for each image without annotations, unless it is a clean scan.

    Args:
      annotations: all annotations of the source.
      annotations_by_id: the annotations that were matched to an image.
      images: all images of the source.
      unused_files: the files that supplied no annotations. An image that one of them references is never clean.
      unannotated_is_clean: whether the user declared all unannotated images clean.
      errors: receives the errors and notes.
    """
    unannotated_ids = sorted(images.files.keys() - annotations_by_id.keys())
    if not unannotated_ids:
        return
    clean_ids: set[str] = set()
    if unannotated_is_clean:
        clean_ids = set(unannotated_ids)
    elif annotations.omits_clean_images:
        # A directory without any annotated image was more likely never annotated.
        annotated_directories = {images.files[image_id].path.parent for image_id in annotations_by_id}
        clean_ids = {
            image_id for image_id in unannotated_ids if images.files[image_id].path.parent in annotated_directories
        }
        if clean_ids:
            errors.notes.append(
                f"{len(clean_ids)} scans without an annotation file are treated as clean, as in Ultralytics: "
                f"{min(clean_ids)}, ..."
            )

    referencing_files = _find_referencing_files(unannotated_ids, images, unused_files)
    referenced_ids_by_suffix = defaultdict(list)
    for image_id in unannotated_ids:
        if image_id in referencing_files:
            referenced_ids_by_suffix[referencing_files[image_id].suffix].append(image_id)
        elif image_id not in clean_ids:
            errors.add_error(
                f"{images.files[image_id].path}: has no annotation (if it is clean, set unannotated_is_clean)"
            )
    for image_ids in referenced_ids_by_suffix.values():
        files = [referencing_files[image_id] for image_id in image_ids]
        errors.add_error(_format_unused_file_error(images.files[image_ids[0]], files))


def _format_unused_file_error(first_image: SourceFile, referencing_files: Sequence[SourceFile]) -> str:
    """Returns one line for a group of images, given the unused file that references each of them."""
    first_file = referencing_files[0]
    file_description = str(first_file.path)
    if other_file_count := len(set(referencing_files)) - 1:
        file_description += f" (and {other_file_count} similar files)"
    image_description = str(first_image.path)
    if other_image_count := len(referencing_files) - 1:
        image_description += f" and {other_image_count} more"

    content = first_file.read(MAX_LIST_BYTES)
    format_names = [name for signature, name in _UNSUPPORTED_FORMAT_SIGNATURES.items() if signature in content]
    format_hint = f" It is {format_names[0]}." if format_names else ""
    return (
        f"{file_description} appears to annotate {image_description}, but was not read.{format_hint} "
        "Export all annotations in one of Pascal VOC, COCO and YOLO, or move the file out of the source if it has none."
    )


def _find_referencing_files(
    image_ids: Sequence[str], images: ImageIndex, unused_files: Sequence[SourceFile]
) -> dict[str, SourceFile]:
    """Maps an image id to an unused file that has the image's stem or mentions the image, if there is one."""
    ids_by_stem = defaultdict(list)
    ids_by_token = defaultdict(list)
    for image_id in image_ids:
        image = images.files[image_id]
        ids_by_stem[image.stem.casefold()].append(image_id)
        # A numeric stem would match coordinates and other numbers.
        names = [image.path.name] if image.stem.isdecimal() else [image.path.name, image.stem]
        for name in names:
            if tokens := _TOKEN_PATTERN.findall(name.casefold()):
                ids_by_token[tokens[-1]].append(image_id)

    referencing_files: dict[str, SourceFile] = {}
    for file in unused_files:
        if not file.size_bytes:
            continue
        stems = {file.stem.casefold(), parse_path(file.stem).stem.casefold()}  # `a.json` or `a.png.json`
        referenced_ids = [image_id for stem in stems for image_id in ids_by_stem.get(stem, ())]
        if _may_contain_annotations(file):
            for token in ids_by_token.keys() & _read_tokens(file):
                referenced_ids += ids_by_token[token]
        referencing_files |= dict.fromkeys(referenced_ids, file)
    return referencing_files


def _may_contain_annotations(file: SourceFile) -> bool:
    if file.suffix == ".txt":
        return bool(re.search("annot|label|box", file.stem.lower()))
    return file.suffix in _STRUCTURED_TEXT_SUFFIXES


def _read_tokens(file: SourceFile) -> list[str]:
    """Returns the case-folded tokens of a text file. NUL bytes, as in UTF-16, are dropped and JSON escapes decoded."""
    text = file.read(MAX_LIST_BYTES).replace(b"\0", b"").decode(errors="replace")
    text = _UNICODE_ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), text)
    return _TOKEN_PATTERN.findall(text.casefold())
