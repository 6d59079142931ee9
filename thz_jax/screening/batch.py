"""Batch prediction: runs a model on a fixed set of files and writes the result files of `thz predict`."""

import logging
import os
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from tfds_thz.files.csv_io import escape_control_characters, format_csv
from tfds_thz.files.output import OutputDirectory
from tfds_thz.logs import get_logger
from thz_jax.data.prefetch import prefetch_map
from thz_jax.evaluation.detections_file import DETECTIONS_FILE
from thz_jax.inference.input_files import assign_image_ids, find_scan_files
from thz_jax.inference.model import Model
from thz_jax.inference.result import ALARM, CLEAR, INCONCLUSIVE_VERDICTS, ScanResult
from thz_jax.quality.speckle_hash import find_copy_indices
from thz_jax.screening import outputs
from thz_jax.screening.options import PEOPLE_FILE, VERDICTS_FILE, PredictOptions
from thz_jax.screening.outputs import VerdictRow
from thz_jax.screening.people import INCOMPLETE, PersonGrouper, PersonRow, get_scan_key
from thz_jax.screening.preannotation import PreAnnotator
from thz_jax.screening.repeats import hash_result, mark_repeated_result
from thz_jax.screening.selection import ScanSelector

logger = get_logger(__name__)

_RENDER_THREAD_COUNT = min(8, (os.cpu_count() or 1) + 2)  # more than the cores, since they also block on disk I/O
_MAX_PENDING_RENDERS = 64
_MAX_FULLY_LISTED_SCANS = 50
_SUMMARY_VERDICTS = (ALARM, *INCONCLUSIVE_VERDICTS, INCOMPLETE, CLEAR)
_RECENT_FILE_COUNT = 5000
"""How far back a repeat is searched. It far exceeds 100 screenings, because files are in name order, not time order."""


def run_batch(options: PredictOptions, model: Model, output: OutputDirectory) -> int:
    """Runs `model` on all of `options.inputs`, reports the verdicts, and writes the result files to `output`.

    An unreadable or unsuitable scan does not stop the run.

    Returns:
      The number of unreadable or unsuitable scans, plus the number of people with a missing view.
    """
    image_ids = assign_image_ids(find_scan_files(options.inputs))
    annotator = _create_annotator(options, model, image_ids)
    draw_outline = annotator is None
    report_clear = _should_report_clear(options, len(image_ids))
    outputs.report_model_info(model, output)

    def write_images(image_id: str, result: ScanResult) -> None:
        for directory_name, png in outputs.render_result_images(result, options.draw_on_scan, draw_outline):
            output.write(f"{directory_name}/{outputs.make_image_file_name(image_id)}", png)

    verdict_rows = []
    serialized_detections = []
    grouper = None
    scan_results = model.judge(image_ids)
    if options.people:
        grouper = PersonGrouper(options.people, options.views or model.card.views, options.inputs)
        scan_results = _mark_repeats(image_ids, scan_results, grouper)
    results = zip(image_ids.values(), scan_results, strict=True)
    hide_progress = None if logger.isEnabledFor(logging.INFO) else True  # None: tqdm hides it unless stderr is a TTY
    with ThreadPoolExecutor(_RENDER_THREAD_COUNT, "render") as pool:
        pending_renders: deque[Future[None]] = deque()
        for image_id, result in tqdm(results, total=len(image_ids), unit="scan", leave=False, disable=hide_progress):
            if report_clear or result.verdict != CLEAR:
                outputs.report_result(result)
            verdict_rows.append(VerdictRow.from_result(image_id, result))
            serialized_detections.append(outputs.serialize_detections(image_id, result))
            if annotator:
                annotator.add_result(result)
            pending_renders.append(pool.submit(write_images, image_id, result))
            if len(pending_renders) > _MAX_PENDING_RENDERS:
                pending_renders.popleft().result()
        for render in pending_renders:
            render.result()

    output.write(DETECTIONS_FILE, outputs.iter_json_array(serialized_detections))
    person_rows: list[PersonRow] = []
    if grouper:
        person_rows = _build_person_rows(grouper, image_ids, verdict_rows)
        output.write(PEOPLE_FILE, format_csv(PersonRow._fields, person_rows))
    for person_row in person_rows:
        if report_clear or person_row.verdict != CLEAR:
            outputs.report_line(person_row)
    _report_verdict_counts("scans", [row.verdict for row in verdict_rows])
    _report_verdict_counts("people", [row.verdict for row in person_rows])
    if annotator:
        annotator.save(output, model.classes)
    output.write(VERDICTS_FILE, format_csv(VerdictRow._fields, verdict_rows))

    inconclusive_scan_count = sum(row.verdict in INCONCLUSIVE_VERDICTS for row in verdict_rows)
    incomplete_person_count = sum(row.verdict == INCOMPLETE for row in person_rows)
    return inconclusive_scan_count + incomplete_person_count


def _create_annotator(
    options: PredictOptions, model: Model, image_ids: dict[Path, str]
) -> PreAnnotator | ScanSelector | None:
    if not options.annotation_format:
        return None
    if options.select_count:
        return ScanSelector(options.annotation_format, options.select_count, image_ids, model.card.trained_on)
    return PreAnnotator(options.annotation_format, options.inputs, image_ids)


def _should_report_clear(options: PredictOptions, scan_count: int) -> bool:
    """Returns False if the lines of clear scans would only obscure the others.

    A program that reads the verdicts from a pipe or a file gets every line, whatever the number of scans.
    """
    if scan_count <= _MAX_FULLY_LISTED_SCANS:
        return True
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    return not (is_terminal or options.annotation_format)


def _report_verdict_counts(plural_noun: str, verdicts: Sequence[str]) -> None:
    """Logs a line such as "300 scans: 12 ALARM, 288 clear." to stderr, if there are several `verdicts`."""
    if len(verdicts) > 1:
        counts = Counter(verdicts)
        counts_text = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in _SUMMARY_VERDICTS if counts[verdict])
        outputs.report_notice(f"{len(verdicts):,} {plural_noun}: {counts_text}.")


def _mark_repeats(files: Iterable[Path], results: Iterable[ScanResult], grouper: PersonGrouper) -> Iterator[ScanResult]:
    """Yields the result of each file, marked if it repeats an earlier view of its person or a recent file."""
    recent_scans: deque[tuple[Path, bytes]] = deque(maxlen=_RECENT_FILE_COUNT)
    scans_by_person: dict[str, list[tuple[Path, bytes]]] = {}
    hashed_results = prefetch_map(lambda result: (result, hash_result(result)), results)
    for file, (result, speckle_hash) in zip(files, hashed_results, strict=True):
        person, _ = grouper.identify_file(file)
        own_scans = scans_by_person.setdefault(person, [])
        candidates = [*own_scans, *recent_scans]
        copy_indices = find_copy_indices(speckle_hash, [other_hash for _, other_hash in candidates])
        copies = (candidates[index][0] for index in copy_indices)
        original = next((copy for copy in copies if get_scan_key(copy) != get_scan_key(file)), None)
        yield mark_repeated_result(result, str(original)) if original else result
        own_scans.append((file, speckle_hash))
        recent_scans.append((file, speckle_hash))


def _build_person_rows(
    grouper: PersonGrouper, files: Iterable[Path], verdict_rows: Iterable[VerdictRow]
) -> list[PersonRow]:
    """Returns the rows of `people.csv`, given one verdict row per file."""
    verdicts = (row.verdict for row in verdict_rows)
    person_rows = grouper.aggregate_verdicts(zip(files, verdicts, strict=True))
    return [row._replace(person=escape_control_characters(row.person)) for row in person_rows]
