"""Measures the latency of `thz predict --watch` from a new file to its verdict line, with an empty and a large log."""

import argparse
import hashlib
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import thz_jax
from thz_jax.inference.input_files import LOG_FILE, find_scan_files
from thz_jax.quality.speckle_hash import HASH_SIZE_BYTES
from thz_jax.screening.outputs import VerdictRow, serialize_detections
from thz_jax.screening.records import ModelInfo, ViewRecord
from thz_jax.screening.watch.directory_poller import FileStat, get_file_stat
from thz_jax.screening.watch.file_tracker import ProcessedFile
from thz_jax.screening.watch.log import PersonAssignment, ScanEntry, WatchLog, make_absolute
from thz_jax.screening.watch.pairing import get_open_screening

VIEWS = ("front", "back")
_ID_PLACEHOLDER = "?"
# Subdirectories of --workdir.
_EMPTY_INPUT = "incoming"
_PROCESSED_INPUT = "kept"
_EMPTY_LOG_OUTPUT = "short"
_LARGE_LOG_OUTPUT = "long"


def populate_log(workdir: Path, row_count: int, scan_files: list[Path], model_name: str) -> None:
    """Writes a log that repeats the model's results on `scan_files`, and an empty input file for each row."""
    model = thz_jax.load(model_name)
    model_info = ModelInfo.from_model(model)
    templates = [
        (
            ViewRecord.from_result("", result),
            VerdictRow.from_result("", result),
            serialize_detections(_ID_PLACEHOLDER, result),
        )
        for result in map(model.predict_one, scan_files)
    ]
    empty_digest = hashlib.sha256().hexdigest()
    (workdir / _PROCESSED_INPUT).mkdir(parents=True)
    with WatchLog(workdir / _LARGE_LOG_OUTPUT / LOG_FILE) as log, log.transaction():
        for index in range(row_count):
            view, row, detections_json = templates[index % len(templates)]
            person = str(index // 2)
            view_name = VIEWS[index % 2]
            file = workdir / _PROCESSED_INPUT / f"{person}_{view_name}.png"
            file.touch()
            log.add_processed_file(file, ProcessedFile(get_file_stat(file) or FileStat(0, 0), empty_digest))
            entry = ScanEntry(
                path=file,
                seen_s=index,
                modified_s=index,
                view=view.model_copy(update={"name": view_name}),
                row=row._replace(image_id=file.stem, file=str(file)),
                detections_json=detections_json.replace(_ID_PLACEHOLDER, file.stem),
                speckle_hash=hashlib.shake_128(file.name.encode()).digest(HASH_SIZE_BYTES),  # that of a distinct scan
            )
            screening = get_open_screening(make_absolute(file), log.list_person_history(person, 1))
            log.add_scan(entry, model_info, PersonAssignment(person, VIEWS, screening))


def measure_watch(input_directory: Path, output_directory: Path, scan_files: list[Path], model_name: str) -> str:
    """Runs `predict --watch` and adds `scan_files` one at a time, the first as a warm-up. Returns the timings."""
    input_directory.mkdir(exist_ok=True)
    flags = ["--watch", "--people=names", f"--model={model_name}", f"--out={output_directory}"]
    command = [sys.executable, "-m", "thz_jax", "predict", *flags, str(input_directory)]
    launch_s = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:

        def wait_for_line(prefix: str) -> None:
            if not any(line.startswith(prefix) for line in process.stdout or ()):
                sys.exit(f"the command exited before it printed {prefix!r}: {' '.join(command)}")

        def measure_latency_s(scan_file: Path, view_name: str) -> float:
            hidden_file = input_directory / ".next"
            shutil.copy(scan_file, hidden_file)
            start_s = time.perf_counter()
            file = hidden_file.rename(input_directory / f"{time.time_ns()}_{view_name}.png")
            wait_for_line(f"{file}: ")
            file.unlink()
            return time.perf_counter() - start_s

        try:
            wait_for_line("Watching")
            first_file, *timed_files = scan_files
            measure_latency_s(first_file, "first")
            startup_s = time.perf_counter() - launch_s
            latencies_ms = [1000 * measure_latency_s(file, VIEWS[index % 2]) for index, file in enumerate(timed_files)]
        finally:
            terminate_s = time.perf_counter()
            process.terminate()
            process.communicate()
    shutdown_s = time.perf_counter() - terminate_s
    return (
        f"median {statistics.median(latencies_ms):.0f} ms, max {max(latencies_ms):.0f} ms; "
        f"{startup_s:.1f} s to the first verdict, {shutdown_s:.1f} s to stop"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory of scans")
    parser.add_argument("--workdir", type=Path, required=True, help="caches the large log between calls")
    parser.add_argument("--model", default="shipped_fast", metavar="RUN")
    parser.add_argument("--rows", type=int, default=100_000, help="the number of scans in the large log")
    parser.add_argument("--scans", type=int, default=40, help="the number of timed scans; 0 only writes the log")
    args = parser.parse_args()
    files = find_scan_files([args.directory])
    if not (args.workdir / _LARGE_LOG_OUTPUT).exists():
        populate_log(args.workdir, args.rows, files[:: max(1, len(files) // 20)], args.model)
    if not args.scans:
        return
    cases = {
        "empty log": (_EMPTY_INPUT, _EMPTY_LOG_OUTPUT),
        "large log": (_EMPTY_INPUT, _LARGE_LOG_OUTPUT),
        "large log, with all its files still in the input directory": (_PROCESSED_INPUT, _LARGE_LOG_OUTPUT),
    }
    # Each case has its own scans, because two cases share a log, in which a scan that is sent again is a repeat.
    case_size = args.scans + 1
    if len(files) < len(cases) * case_size:
        parser.error(f"--scans={args.scans} requires {len(cases) * case_size} scans, got {len(files)}")
    for case_index, (case_name, (input_name, output_name)) in enumerate(cases.items()):
        case_files = files[case_index * case_size : (case_index + 1) * case_size]
        summary = measure_watch(args.workdir / input_name, args.workdir / output_name, case_files, args.model)
        print(f"{case_name}: {summary}", flush=True)


if __name__ == "__main__":
    main()
