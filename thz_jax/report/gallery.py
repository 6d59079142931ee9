"""Builds `gallery.html`, the only page that shows scans."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from tfds_thz.classes import get_display_names
from tfds_thz.records import ScanRecord
from thz_jax.data.dataset import Dataset
from thz_jax.evaluation.evaluator import EvaluationResult
from thz_jax.inference import drawing
from thz_jax.metrics.error_analysis import ErrorCase
from thz_jax.metrics.person_level import anonymize_subjects
from thz_jax.report.glossary import format_split_name
from thz_jax.report.history import RunHistory
from thz_jax.report.page import Figure, Page, Section

GALLERY_FILE = "gallery.html"
PRIVACY_WARNING = "This page shows scans of people's bodies and faces, and their file names. Do not share it."
_MAX_MINING_EXAMPLES = 6
_MAX_ERROR_CASES = 18
_THUMBNAIL_SIZE_WH = (320, 640)


def draw_annotations(dataset: Dataset, record: ScanRecord) -> Image.Image:
    """Returns the scan of `record` with its ground-truth boxes drawn on it."""
    image = Image.fromarray(dataset.reader.read_pixels(record))
    return drawing.draw_boxes(image, record.boxes_xyxy, drawing.GROUND_TRUTH_COLOUR)


def make_thumbnail(image: Image.Image, caption: str) -> Figure:
    """Downscales `image` in place and returns it as a JPEG figure."""
    image.thumbnail(_THUMBNAIL_SIZE_WH)
    return Figure(name="", content=drawing.encode_image(image, "JPEG"), caption=caption, media_type="image/jpeg")


def crop_around_box(image: Image.Image, box_xyxy: np.ndarray) -> Image.Image:
    """Returns a square crop centred on `box_xyxy` [4], with a margin that shows the box's surroundings."""
    box_xyxy = box_xyxy.clip(0, (*image.size, *image.size))
    centre_x, centre_y = (box_xyxy[:2] + box_xyxy[2:]) / 2
    longer_side = (box_xyxy[2:] - box_xyxy[:2]).max()
    radius = max(0.75 * longer_side, image.height / 11, 1)
    return image.crop((centre_x - radius, centre_y - radius, centre_x + radius, centre_y + radius))


def build_gallery_page(result: EvaluationResult, history: RunHistory, dataset: Dataset) -> Page:
    """Returns the page of the worst misses and false alarms, and of each mining round's hardest and easiest scans."""
    analysis = result.error_analysis
    sections = [
        Section("Worst misses", figures=_draw_error_cases(result, dataset, analysis.misses, draw_detection=False)),
        Section(
            "Highest-scoring false alarms",
            ["Some may be real objects whose annotation is missing. thz audit searches for those."],
            figures=_draw_error_cases(result, dataset, analysis.false_alarms, draw_detection=True),
        ),
        *_build_mining_sections(history, dataset),
    ]
    description = f"Green boxes are annotations. Red boxes are alarms: detections with {result.operating_point}."
    if pseudonyms := anonymize_subjects(result.predictions.records):
        pseudonym_list = ", ".join(f"{pseudonym} is {subject}" for subject, pseudonym in pseudonyms.items())
        description += f" In the report, {pseudonym_list}."
    return Page(
        title=f"Gallery of {result.predictions.name} on {format_split_name(result.predictions.split)}",
        description=description,
        sections=[section for section in sections if section.figures],
        warning=PRIVACY_WARNING,
        has_thumbnails=True,
    )


def _draw_error_cases(
    result: EvaluationResult, dataset: Dataset, cases: Sequence[ErrorCase], draw_detection: bool
) -> list[Figure]:
    class_names = get_display_names(result.classes)
    figures = []
    for case in cases[:_MAX_ERROR_CASES]:
        record = result.predictions.records[case.scan_index]
        image = draw_annotations(dataset, record)
        if draw_detection:
            image = drawing.draw_boxes(image, case.box_xyxy[None], drawing.ALARM_COLOUR)
        caption = f"{class_names[case.label]}, score {case.score:.2f}: {record.id}"
        figures.append(make_thumbnail(crop_around_box(image, case.box_xyxy), caption))
    return figures


def _build_mining_sections(history: RunHistory, dataset: Dataset) -> list[Section]:
    train_records = {record.id: record for record in dataset.splits["train"]}

    def draw_ranked_scan(row: dict[str, str]) -> Figure:
        image = draw_annotations(dataset, train_records[row["scan"]])
        return make_thumbnail(image, f"loss {float(row['loss']):.3f}: {row['scan']}")

    sections = []
    for round_number, ranking in enumerate(history.rankings, start=1):
        hardest_first = [row for row in ranking if row["scan"] in train_records]
        easiest_first = [row for row in reversed(hardest_first) if len(train_records[row["scan"]].labels)]
        for title, rows in (("hardest scans", hardest_first), ("easiest scans with an object", easiest_first)):
            figures = [draw_ranked_scan(row) for row in rows[:_MAX_MINING_EXAMPLES]]
            sections.append(Section(f"Mining round {round_number}: the {title}", figures=figures))
    return sections
