"""Imports a `watch.json` into the watch log. `thz_jax.migrations.watch_state` parses the format."""

from pathlib import Path

from tfds_thz.errors import InputError
from tfds_thz.files.atomic import format_json, parse_json, replace_file
from tfds_thz.files.csv_io import escape_control_characters
from tfds_thz.files.output import METADATA_DIRECTORY, list_results
from thz_jax.evaluation.detections_file import DETECTIONS_FILE
from thz_jax.inference.input_files import OUTLINES_DIRECTORY
from thz_jax.migrations.watch_state import UpgradedScan, UpgradedWatchState, upgrade_watch_state
from thz_jax.screening.options import LEGACY_WATCH_STATE_FILE, VERDICTS_FILE, PredictOptions
from thz_jax.screening.outputs import VerdictRow, make_image_file_name
from thz_jax.screening.people import ExpectedViews, PersonGrouper
from thz_jax.screening.records import ModelInfo, ViewRecord
from thz_jax.screening.watch.directory_poller import FileStat
from thz_jax.screening.watch.file_tracker import ProcessedFile
from thz_jax.screening.watch.log import PersonAssignment, ScanEntry, WatchLog, make_absolute
from thz_jax.screening.watch.pairing import get_open_screening


def import_watch_state(options: PredictOptions, expected_views: ExpectedViews, log: WatchLog) -> None:
    """Adds the scans of the output directory's `watch.json`, if it has one, to an empty `log`.

    Each step is idempotent, and the file is moved to the metadata directory last, so a killed import can be repeated.
    """
    directory = options.output_directory
    state_path = directory / LEGACY_WATCH_STATE_FILE
    if not state_path.exists():
        return
    is_log_empty = not log.count_scans()
    detections_path = directory / DETECTIONS_FILE
    detections = parse_json(detections_path.read_bytes()) if is_log_empty and detections_path.exists() else []
    try:
        state = upgrade_watch_state(parse_json(state_path.read_bytes()), detections, state_path.stat().st_mtime)
        model = ModelInfo.model_validate({name: state["model_fields"].get(name) for name in ModelInfo.model_fields})
    except ValueError:
        raise InputError(f"{state_path} is not a --watch state file, or is corrupt. Choose another --out.") from None
    if is_log_empty:
        with log.transaction():
            _add_state_to_log(state, model, options, expected_views, log)
    if VERDICTS_FILE in list_results(directory):
        (directory / VERDICTS_FILE).unlink()  # it is exported again, with the current columns
    replace_file(state_path, directory / METADATA_DIRECTORY / LEGACY_WATCH_STATE_FILE)


def _add_state_to_log(
    state: UpgradedWatchState, model: ModelInfo, options: PredictOptions, expected_views: ExpectedViews, log: WatchLog
) -> None:
    for path, (size, modified_ns) in state["file_stats"].items():
        log.add_processed_file(Path(path), ProcessedFile(FileStat(size, modified_ns)))
    grouper = PersonGrouper(state["grouping"], expected_views, options.inputs) if state["grouping"] else None
    for scan in state["scans"]:
        view_name = ""
        assignment = None
        if grouper:
            file = Path(scan["file"])
            person, view_name = grouper.identify_file(file)
            screening = get_open_screening(make_absolute(file), log.list_person_history(person, 1))
            assignment = PersonAssignment(person, grouper.expected_views, screening)
        log.add_scan(_make_scan_entry(scan, view_name, options.output_directory), model, assignment)


def _make_scan_entry(scan: UpgradedScan, view_name: str, output_directory: Path) -> ScanEntry:
    image_path = f"{OUTLINES_DIRECTORY}/{make_image_file_name(scan['image_id'])}"
    return ScanEntry(
        path=Path(scan["file"]),
        seen_s=scan["time_s"],
        modified_s=scan["time_s"],
        view=ViewRecord(name=view_name, verdict=scan["verdict"], cause=scan["detail"]),
        row=VerdictRow(
            image_id=escape_control_characters(scan["image_id"]),
            file=escape_control_characters(scan["file"]),
            verdict=scan["verdict"],
            detail=escape_control_characters(scan["detail"]),
        ),
        detections_json=format_json(scan["detections"], indent=None).strip()[1:-1],
        image_path=image_path if (output_directory / image_path).exists() else "",
    )
