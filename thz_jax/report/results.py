"""Writes the output directory of one evaluation."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from tfds_thz.files.atomic import format_json
from tfds_thz.files.output import InputPaths, OutputDirectory, open_output_directory
from tfds_thz.records import ScanRecord
from thz_jax.data.dataset import Dataset
from thz_jax.evaluation.detections_file import DETECTIONS_FILE
from thz_jax.evaluation.evaluator import EvaluationResult
from thz_jax.metrics.coco import serialize_detections
from thz_jax.metrics.detections import Detections
from thz_jax.report import papers
from thz_jax.report.fine_tuning import StartComparison
from thz_jax.report.gallery import GALLERY_FILE, build_gallery_page
from thz_jax.report.history import RunHistory
from thz_jax.report.sections import build_report_page

METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"


def open_results_directory(
    path: Path,
    inputs: InputPaths = (),
    gallery: bool = False,
    scored_file: Path | None = None,
    command: str = "evaluate",
    names: Sequence[str] = (METRICS_FILE, REPORT_FILE),
) -> AbstractContextManager[OutputDirectory]:
    """Opens the output directory of a command that writes detections.json and a report.

    Args:
      path: the output directory.
      inputs: the paths that the command reads, which are never overwritten.
      gallery: whether the command writes gallery.html.
      scored_file: the detections file under evaluation, if any. If it is `path`/detections.json, it is left unchanged.
      command: the command that owns the directory.
      names: the command's other main output files.
    """
    file_names = list(names)
    if gallery:
        file_names.append(GALLERY_FILE)
    if scored_file is None or scored_file.resolve() != (path / DETECTIONS_FILE).resolve():
        file_names.append(DETECTIONS_FILE)
    return open_output_directory(path, command, [*inputs, scored_file], file_names)


def save_detections(
    output: OutputDirectory,
    records: Sequence[ScanRecord],
    detections: Sequence[Detections],
    file_name: str = DETECTIONS_FILE,
) -> None:
    """Writes the detections of each record in the COCO results format, unless `file_name` is one of the inputs."""
    if output.is_input(file_name):
        return
    detections_by_id = dict(zip((record.id for record in records), detections, strict=True))
    output.write(file_name, serialize_detections(detections_by_id))


def save_results(
    output: OutputDirectory,
    result: EvaluationResult,
    dataset: Dataset,
    run_directory: Path | None = None,
    gallery: bool = False,
    comparison: StartComparison | None = None,
) -> str:
    """Writes detections.json, metrics.json, report.html, tables/ and figures/.

    Args:
      output: a directory opened by `open_results_directory`.
      result: the evaluation to write.
      dataset: the evaluated dataset, from which the gallery reads pixels.
      run_directory: the run that trained the model. If it has a history, the report includes training curves.
      gallery: also write gallery.html, which shows scans.
      comparison: of a fine-tuned model with its starting model.

    Returns:
      A summary for the terminal.
    """
    save_detections(output, result.predictions.records, result.predictions.detections)
    history = RunHistory.from_run_directory(run_directory)
    if gallery:
        output.write(GALLERY_FILE, build_gallery_page(result, history, dataset).render_html())
    page = build_report_page(result, history, comparison)
    grid_table = papers.build_threshold_grid_table(result.threshold_grid)
    output.write(grid_table.csv_path, grid_table.to_csv())
    report_path = page.save(output, REPORT_FILE)
    comparison_fields = {"starting_model": comparison.to_json()} if comparison else {}
    output.write(METRICS_FILE, format_json(result.to_json() | comparison_fields))
    blocks = [
        f"\n{page.title}. {page.description}",
        papers.build_headline_table(result).to_text(),
        papers.build_class_table(result).to_text(),
        *([comparison.build_table().to_text()] if comparison else []),
        "\n".join([*page.summary, f"Report: {report_path}"]),
    ]
    return "\n\n".join(blocks)


def write_results(
    result: EvaluationResult,
    dataset: Dataset,
    output_directory: Path,
    run_directory: Path | None = None,
    gallery: bool = False,
    comparison: StartComparison | None = None,
) -> str:
    """Opens `output_directory`, calls `save_results` on it, and returns the summary for the terminal."""
    with open_results_directory(output_directory, gallery=gallery) as output:
        return save_results(output, result, dataset, run_directory, gallery, comparison)
