"""The per-scan outputs of `thz predict`, with or without `--watch`: terminal lines, CSV rows, JSON and images."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self
from urllib.parse import quote

from tfds_thz.files.atomic import format_json
from tfds_thz.files.csv_io import escape_control_characters
from tfds_thz.files.output import OutputDirectory
from tfds_thz.files.sources import compute_digest
from tfds_thz.logs import RESULT, get_logger
from thz_jax.inference import drawing
from thz_jax.inference.input_files import ON_SCANS_DIRECTORY, OUTLINES_DIRECTORY
from thz_jax.inference.model import Model
from thz_jax.inference.result import CLEAR, UNREADABLE, ScanResult, Verdict
from thz_jax.metrics.coco import to_coco_results
from thz_jax.screening.options import MODEL_INFO_FILE
from thz_jax.screening.records import ModelInfo

logger = get_logger(__name__)

_MAX_STEM_BYTES = 220  # leaves room for the timestamp prefix of --watch and the suffix in a file name of 255 bytes
_TRUNCATED_STEM_LENGTH = 50


class VerdictRow(NamedTuple):
    """A row of `verdicts.csv`. The field names are its column headers."""

    image_id: str
    file: str
    verdict: Verdict
    detail: str

    @classmethod
    def from_result(cls, image_id: str, result: ScanResult) -> Self:
        """Builds the row for `result`. A clear row states the threshold if the user overrode it."""
        if result.verdict == CLEAR and result.operating_point.overridden:
            detail = f"no box with {result.operating_point}"
        else:
            detail = result.format_detail()
        return cls(
            image_id=escape_control_characters(image_id),
            file=escape_control_characters(str(result.path)),
            verdict=result.verdict,
            detail=escape_control_characters(detail),
        )


def report_line(line: object) -> None:
    """Logs `str(line)` as a result, which goes to stdout. It is escaped, so that a file name cannot forge a line."""
    logger.info(escape_control_characters(str(line)), extra=RESULT)


def report_notice(line: str, level: int = logging.INFO) -> None:
    """Logs a status line or a warning, which goes to stderr. Control characters are escaped."""
    logger.log(level, escape_control_characters(line))


def report_result(result: ScanResult) -> None:
    """Logs the verdict line of one scan: to stderr if the scan is unreadable, otherwise to stdout."""
    line = f"{result.path}: {result.verdict} {result.format_detail(use_full_names=True)}".rstrip()
    if result.verdict == UNREADABLE:
        report_notice(line, logging.WARNING)
    else:
        report_line(line)


def report_model_info(model: Model, output: OutputDirectory) -> ModelInfo:
    """Writes `model.json`, logs the model's settings and warnings, and returns the content of that file."""
    model_info = ModelInfo.from_model(model)
    output.write(MODEL_INFO_FILE, format_json(model_info.model_dump()))
    report_notice(f"Model {model.name}, {model.mode} mode, {model.precision}. {model.alarm_rule}")
    for message in model.warning_messages:
        report_notice(message, logging.WARNING)
    return model_info


def serialize_detections(image_id: str, result: ScanResult) -> str:
    """Returns one scan's elements of `detections.json` as JSON text, without the brackets of the array."""
    return format_json(to_coco_results(image_id, result), indent=None).strip()[1:-1]


def iter_json_array(fragments: Iterable[str]) -> Iterator[str]:
    """Yields the chunks of a JSON array that joins `fragments` from `serialize_detections`, skipping empty ones."""
    yield "["
    separator = ""
    for fragment in fragments:
        if fragment:
            yield separator + fragment
            separator = ", "
    yield "]\n"


def make_image_file_name(image_id: str) -> str:
    """Returns the name of the PNG file for `image_id`.

    Path separators and control characters are percent-encoded. An id that is a relative path, or too long for a file
    name, is truncated and made unique by a digest.
    """
    stem = "".join(_escape_file_name_character(character) for character in image_id.removeprefix("./"))
    if image_id.startswith("./") or len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = f"{stem[-_TRUNCATED_STEM_LENGTH:]}-{compute_digest(image_id)}"
    return f"{stem}.png"


def _escape_file_name_character(character: str) -> str:
    if character in "%/\\" or escape_control_characters(character) != character:
        return quote(os.fsencode(character), safe="")
    return character


def render_result_images(
    result: ScanResult, draw_on_scan: bool, draw_outline: bool = True
) -> Iterator[tuple[str, bytes]]:
    """Yields (directory name, PNG file content) for each image of `result`. An unreadable scan yields none."""
    if result.pixels is None:
        return
    if draw_outline and result.verdict == CLEAR:
        yield OUTLINES_DIRECTORY, drawing.get_blank_outline_png()
    elif draw_outline:
        outline = drawing.draw_result(result, result.pixels, on_scan=False)
        yield OUTLINES_DIRECTORY, drawing.encode_image(outline, "PNG")
    if draw_on_scan:
        overlay = drawing.draw_result(result, result.pixels, on_scan=True)
        yield ON_SCANS_DIRECTORY, drawing.encode_image(overlay, "PNG")
