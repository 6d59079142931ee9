"""`predict --select`: selects the scans that are most useful to annotate, and writes them as a dataset.

This is uncertainty sampling, stratified by the kind of error, without near-duplicates.
"""

import logging
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from tfds_thz.annotations.formats import FORMATS
from tfds_thz.annotations.raw import ExportedScan
from tfds_thz.errors import InputError
from tfds_thz.files.csv_io import escape_control_characters, format_csv
from tfds_thz.files.output import OutputDirectory
from tfds_thz.files.sources import compute_digest
from tfds_thz.scans.images import compute_fingerprint, encode_png
from thz_jax.inference.image_loading import read_scan
from thz_jax.inference.result import ScanResult
from thz_jax.metrics.detections import pairwise_iou
from thz_jax.quality.speckle_hash import NO_HASH, compute_speckle_hash, find_copy_indices
from thz_jax.screening.options import LABELS_DIRECTORY, TO_LABEL_FILE
from thz_jax.screening.outputs import report_notice
from thz_jax.screening.preannotation import RANKING_COLUMNS, build_preannotation_record
from thz_jax.screening.uncertainty import ERROR_KINDS, PossibleError, Uncertainty, compute_uncertainty

_SPLIT = "train"
"""The selected scans are harder than typical ones, and would bias val and test."""
_THUMBNAIL_WH = (16, 32)
_MIN_SAME_POSE_CORRELATION = 0.94
"""In the public train split, 95% of the scans reach it with their twin, taken moments later in the same pose."""
_MIN_SAME_LOCATION_IOU = 0.3
_MIN_SAME_DETECTION_SCORE_RATIO = 0.5
_MAX_STEM_LENGTH = 55  # at most 220 bytes in UTF-8, which leaves room for a digest and a suffix
_UNSAFE_CHARACTER_PATTERN = re.compile(r"[^\w .()+,=@-]")


class Candidate(NamedTuple):
    """A readable scan. `result` has no pixels, since those of all candidates may not fit in memory."""

    image_id: str
    file: Path
    fingerprint: str
    result: ScanResult
    uncertainty: Uncertainty


class ScanSignature(NamedTuple):
    """The features of a scan's pixels by which near-duplicates are found."""

    speckle_hash: bytes
    thumbnail: np.ndarray
    """Flattened, with zero mean and unit norm, so that the dot product of two thumbnails is their correlation."""

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Self:
        """Computes the signature of a scan, uint8 [H, W]."""
        thumbnail = np.asarray(Image.fromarray(pixels).resize(_THUMBNAIL_WH, Image.Resampling.BOX), float).ravel()
        centred = thumbnail - thumbnail.mean()
        return cls(compute_speckle_hash(pixels), centred / (np.linalg.norm(centred) or 1))


class SelectedScan(NamedTuple):
    """A candidate with the error for which it is selected. `error` is None for a scan without detections."""

    candidate: Candidate
    error: PossibleError | None
    signature: ScanSignature


def is_near_duplicate(scan: SelectedScan, selected_scans: Sequence[SelectedScan]) -> bool:
    """Returns True if `scan` adds nothing to `selected_scans`.

    That holds for a copy, also a recompressed, resized or mirrored one. It also holds for another scan of the same pose
    if the detection that `scan.error` refers to is in both.
    """
    if find_copy_indices(scan.signature.speckle_hash, [other.signature.speckle_hash for other in selected_scans]):
        return True
    return any(
        _has_detection(other.candidate.result, scan.error)
        for other in selected_scans
        if scan.signature.thumbnail @ other.signature.thumbnail >= _MIN_SAME_POSE_CORRELATION
    )


def _has_detection(result: ScanResult, error: PossibleError | None) -> bool:
    """Returns True if `result` has a box of comparable score at the location of `error`, or if `error` is None."""
    if error is None:
        return True
    boxes_xyxy = result.boxes_xyxy[result.scores >= _MIN_SAME_DETECTION_SCORE_RATIO * error.score]
    return bool((pairwise_iou(error.box_xyxy[None], boxes_xyxy) >= _MIN_SAME_LOCATION_IOU).any())


class ScanSelector:
    """Collects scan results, and writes the most useful scans with their pre-annotations.

    Args:
      annotation_format: "voc", "coco" or "yolo".
      select_count: the maximum number of scans to write.
      image_ids: the id of each scan file whose result will be added.
      train_fingerprints: those of the model's training scans, which are annotated already.
    """

    def __init__(
        self, annotation_format: str, select_count: int, image_ids: dict[Path, str], train_fingerprints: Collection[str]
    ) -> None:
        self._format = FORMATS[annotation_format]
        self._select_count = select_count
        self._image_ids = image_ids
        self._train_fingerprints = frozenset(train_fingerprints)
        self._candidates: list[Candidate] = []
        self._skipped_counts: Counter[str] = Counter()

    def add_result(self, result: ScanResult) -> None:
        """Adds one scan as a candidate, unless it is unreadable."""
        if result.path is None or result.pixels is None:
            return
        candidate = Candidate(
            image_id=self._image_ids[result.path],
            file=result.path,
            fingerprint=compute_fingerprint(result.pixels),
            result=replace(result, pixels=None),
            uncertainty=compute_uncertainty(result),
        )
        self._candidates.append(candidate)

    def save(self, output: OutputDirectory, classes: Sequence[str]) -> None:
        """Writes the selected scans to `labels/`, lists them in `to_label.csv`, and logs a summary.

        The images are PNG files of the decoded pixels in one directory. A browser cannot show arrays or TIFF files, and
        Label Studio's YOLO importer does not search subdirectories.
        """
        exported_scans = []
        rows = []
        kind_counts: Counter[str] = Counter()
        used_stems: set[str] = set()
        for (candidate, error, _), pixels in self._iter_selected_scans():
            stem = _make_unique_stem(candidate.image_id, used_stems)
            used_stems.add(stem.casefold())
            record = build_preannotation_record(stem, candidate.result)
            scan = ExportedScan(record, PurePosixPath(f"{stem}.png"), _SPLIT)
            exported_scans.append(scan)
            output.write(f"{LABELS_DIRECTORY}/{self._format.get_image_path(scan)}", encode_png(pixels))
            reason, kind = (error.reason, error.kind) if error else ("", "")
            kind_counts[kind] += 1
            row = (str(scan.image_path), f"{candidate.uncertainty.value:.3f}", reason, kind, str(candidate.file))
            rows.append([escape_control_characters(cell) for cell in row])
        if exported_scans:
            for file_name, content in self._format.serialize_annotations(exported_scans, classes).items():
                output.write(f"{LABELS_DIRECTORY}/{file_name}", content)
        output.write(TO_LABEL_FILE, format_csv((*RANKING_COLUMNS, "kind", "file"), rows))
        self._report_selection(kind_counts, output.path / LABELS_DIRECTORY)

    def _iter_selected_scans(self) -> Iterator[tuple[SelectedScan, np.ndarray]]:
        """Yields up to `select_count` scans with their pixels, most useful first.

        Each kind of error has a queue, by descending probability. The next scan comes from the queue with the highest
        probability / (1 + scans selected from it), so that each kind's share follows its probabilities. One ranking
        would start with wrong classes alone, since the other two kinds have a probability of at most 0.5.
        """
        candidates = self._filter_candidates()
        ranked_errors = sorted(
            ((error, candidate) for candidate in candidates for error in candidate.uncertainty.errors),
            key=lambda entry: -entry[0].probability,
        )
        queues = {kind: deque(entry for entry in ranked_errors if entry[0].kind == kind) for kind in ERROR_KINDS}
        selected_counts = dict.fromkeys(ERROR_KINDS, 0)

        def generate_entries() -> Iterator[tuple[PossibleError | None, Candidate]]:
            while heads := [queue[0][0] for queue in queues.values() if queue]:
                best_error = max(heads, key=lambda head: head.probability / (1 + selected_counts[head.kind]))
                yield queues[best_error.kind].popleft()
            yield from ((None, candidate) for candidate in candidates if not candidate.uncertainty.errors)

        selected_scans: list[SelectedScan] = []
        visited_files = set()
        for error, candidate in generate_entries():
            if candidate.file in visited_files:
                continue
            visited_files.add(candidate.file)
            pixels = _read_unchanged_pixels(candidate)
            if pixels is None:
                self._skipped_counts["changed or deleted"] += 1
                continue
            scan = SelectedScan(candidate, error, ScanSignature.from_pixels(pixels))
            if candidate.result.cause and scan.signature.speckle_hash == NO_HASH:
                self._skipped_counts["blank"] += 1
            elif is_near_duplicate(scan, selected_scans):
                self._skipped_counts["near-duplicate"] += 1
            else:
                selected_scans.append(scan)
                if error:
                    selected_counts[error.kind] += 1
                yield scan, pixels
                if len(selected_scans) == self._select_count:
                    return

    def _filter_candidates(self) -> list[Candidate]:
        """Returns the candidates that pass input validation and are not training scans, and counts the others."""
        candidates = self._candidates
        valid_candidates = [candidate for candidate in candidates if not candidate.result.cause]
        # If most scans fail, the model is from another scanner or is not validated, and these scans are what it needs.
        if 2 * len(valid_candidates) >= len(candidates):
            self._skipped_counts["unsuitable"] = len(candidates) - len(valid_candidates)
            candidates = valid_candidates
        else:
            message = "Most scans are unsuitable for this model. They are selected too, so check each for damage."
            report_notice(message, logging.WARNING)

        new_candidates = [
            candidate for candidate in candidates if candidate.fingerprint not in self._train_fingerprints
        ]
        if candidates and not new_candidates:
            report_notice("The model was trained on all of these scans, so they have annotations.", logging.WARNING)
            return candidates
        self._skipped_counts["in the model's training set"] = len(candidates) - len(new_candidates)
        return new_candidates

    def _report_selection(self, kind_counts: Counter[str], directory: Path) -> None:
        """Logs the numbers of selected and skipped scans. The kind "" counts the scans without detections."""
        descriptions = {kind: f"for a possible {kind}" for kind in ERROR_KINDS} | {"": "without detections"}
        counts_text = ", ".join(
            f"{kind_counts[kind]:,} {text}" for kind, text in descriptions.items() if kind_counts[kind]
        )
        selected_count = kind_counts.total()
        if selected_count:
            line = f"Selected {selected_count:,} of {len(self._image_ids):,} scans into {directory}: {counts_text}."
        else:
            line = "No scan could be selected."
        if skipped_counts := +self._skipped_counts:
            line += f" Skipped: {', '.join(f'{count:,} {reason}' for reason, count in skipped_counts.items())}."
        report_notice(line, logging.INFO if selected_count == self._select_count else logging.WARNING)


def _read_unchanged_pixels(candidate: Candidate) -> np.ndarray | None:
    """Reads the scan again. Returns None if the file no longer contains the scan that the detections belong to."""
    try:
        pixels = read_scan(candidate.file, candidate.result.intensity_rule).pixels
    except InputError:
        return None
    return pixels if compute_fingerprint(pixels) == candidate.fingerprint else None


def _make_unique_stem(image_id: str, used_stems: Collection[str]) -> str:
    """Returns a file stem for `image_id` that is safe in a URL or a list, and whose casefold is not in `used_stems`.

    An id that is a relative path, such as `./ann/front.png`, becomes `ann_front`, which still identifies the view.
    """
    name = str(PurePosixPath(image_id).with_suffix("")) if image_id.startswith("./") else image_id
    stem = _UNSAFE_CHARACTER_PATTERN.sub("_", name).strip(". ")
    if stem and len(stem.encode()) <= 4 * _MAX_STEM_LENGTH and stem.casefold() not in used_stems:
        return stem
    return f"{compute_digest(image_id)}-{stem[-_MAX_STEM_LENGTH:]}"
