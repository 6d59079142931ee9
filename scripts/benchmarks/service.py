"""Benchmarks a `thz serve` that it starts locally.

request: the latency of a request against `model.detect`, in a large log and with the operator's screen open.
polling: the cost of the screen's requests in a small and in a large log.
load: the throughput, and the responses that the log is missing after SIGKILL.
"""

import argparse
import contextlib
import csv
import io
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import thz_jax
from tfds_thz import synthetic
from thz_jax.cli.allocator import restart_with_huge_pages
from thz_jax.cli.runtime import set_up_process
from thz_jax.metrics.operating_point import OperatingPoint
from thz_jax.quality.speckle_hash import HASH_SIZE_BYTES
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.records import AlarmRecord, ModelInfo, ViewRecord
from thz_jax.screening.repeats import RECENT_SCREENING_COUNT
from thz_jax.screening.service.settings import TOKEN_VARIABLE

PersonScans = dict[str, bytes]
"""The file content of each view, by view name."""
_POLL_INTERVAL_S = 0.2  # the same as the operator's screen
_SMALL_LOG_SIZE = 100
_POLL_COUNT = 200
_POLLED_PATHS = ("/screen", "/cases?state=open&limit=50")


class ServiceProcess(NamedTuple):
    url: str
    process: subprocess.Popen[str]
    log_file: Path


def load_people(directory: Path | None, count: int) -> list[PersonScans]:
    """Returns up to `count` people from files whose names differ only in front and back, or synthetic ones."""
    if directory:
        front_files = sorted(directory.glob("*front*"))
        pairs = [(front, front.with_name(front.name.replace("front", "back"))) for front in front_files]
        pairs = [(front, back) for front, back in pairs if back.exists()]
        stride = max(1, len(pairs) // count)
        return [{"front": front.read_bytes(), "back": back.read_bytes()} for front, back in pairs[::stride][:count]]
    scans = [content for name, content in synthetic.generate_voc_files(count, seed=1).items() if name.endswith(".png")]
    return [{"front": front, "back": back} for front, back in zip(scans[::2], scans[1::2], strict=True)]


def fill_log(log_file: Path, person_count: int, open_case_count: int) -> None:
    """Writes `person_count` screenings, of which `open_case_count`, evenly spaced, are alarms without an outcome."""
    model_info = ModelInfo(
        model="earlier",
        weights_crc32=0,
        classes=("CK",),
        mode="fast",
        precision="float32",
        operating_point=OperatingPoint(),
    )
    box_xyxy = (212, 575, 252, 645)
    alarm = AlarmRecord(name="CK", full_name="ceramic knife (CK)", score=0.9, box_xyxy=box_xyxy, outline_xyxy=box_xyxy)
    clear_views = [ViewRecord(name=name, verdict="clear") for name in ("front", "back")]
    alarm_views = [ViewRecord(name="front", verdict="ALARM", alarms=(alarm,)), clear_views[1]]
    alarm_indices = {index * person_count // open_case_count for index in range(open_case_count)}
    rng = np.random.default_rng(0)
    with ScreeningLog(log_file) as log, log.transaction():
        for index in range(person_count):
            views = alarm_views if index in alarm_indices else clear_views
            is_recent = index >= person_count - RECENT_SCREENING_COUNT  # the service reads no older hashes
            speckle_hashes = [rng.bytes(HASH_SIZE_BYTES) for _ in views] if is_recent else []
            log.add_screening(views, len(views), model_info, speckle_hashes=speckle_hashes)


@contextlib.contextmanager
def run_service(
    model: str | None, fast: bool, person_count: int = 0, open_case_count: int = 0
) -> Iterator[ServiceProcess]:
    """Runs `thz serve` on a log from `fill_log`, and polls it as an open operator's screen does."""
    with tempfile.TemporaryDirectory(dir=".") as directory:  # not /tmp, which may be a tmpfs
        log_file = Path(directory, "log.sqlite")
        fill_log(log_file, person_count, open_case_count)
        command = [sys.executable, "-m", "thz_jax", "serve", "--port=0", f"--log={log_file}"]
        if model:
            command.append(f"--model={model}")
        if fast:
            command.append("--fast")
        environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            stop_event = threading.Event()
            try:
                assert process.stderr
                url = next(match[1] for line in process.stderr if (match := re.match(r"Ready.* (http\S+)\.", line)))
                threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
                threading.Thread(target=_poll_screen, args=(url, stop_event), daemon=True).start()
                yield ServiceProcess(url, process, log_file)
            finally:
                stop_event.set()
                process.terminate()
                process.wait()


def _create_client(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, trust_env=False, timeout=120)


def _poll_screen(url: str, stop_event: threading.Event) -> None:
    with _create_client(url) as client, contextlib.suppress(httpx.TransportError):
        screen_path, cases_path = _POLLED_PATHS
        previous_version = None
        while not stop_event.wait(_POLL_INTERVAL_S):
            version = client.get(screen_path).json()["version"]
            if version != previous_version:
                client.get(cases_path)
            previous_version = version


def _post_screening(client: httpx.Client, scans: PersonScans, screening_id: str) -> dict[str, Any]:
    return client.post("/screenings", files=scans, data={"id": screening_id}).raise_for_status().json()


def _get_metric(client: httpx.Client, name: str) -> float:
    families = text_string_to_metric_families(client.get("/metrics").text)
    return next(sample.value for family in families for sample in family.samples if sample.name == name)


def measure_request_latency(args: argparse.Namespace) -> None:
    """Alternates between `model.detect` and a request on the same bytes, and prints the median latencies."""
    people = load_people(args.scans, args.people)
    model = thz_jax.load(args.model, fast=args.fast)
    model.detect(list(people[0].values()))  # compiles the model
    detect_durations_s = []
    request_durations_s = []
    mismatch_count = 0
    with (
        run_service(args.model, args.fast, args.log_people, args.open_cases) as service,
        _create_client(service.url) as client,
    ):
        for index, scans in enumerate(people):
            time.sleep(0.05)  # lets the drift monitoring after the previous response finish before `detect` is timed
            detect_start_s = time.perf_counter()
            results = model.detect(list(scans.values()))
            request_start_s = time.perf_counter()
            screening = _post_screening(client, scans, f"p{index}")
            request_durations_s.append(time.perf_counter() - request_start_s)
            detect_durations_s.append(request_start_s - detect_start_s)
            if [view["verdict"] for view in screening["views"].values()] != [result.verdict for result in results]:
                mismatch_count += 1
    detect_ms = 1000 * statistics.median(detect_durations_s)
    request_ms = 1000 * statistics.median(request_durations_s)
    print(f"{model}, medians of {len(people)} people, after {args.log_people:,} with {args.open_cases:,} open cases")
    print(f"detect {detect_ms:.0f} ms, request {request_ms:.0f} ms, ratio {request_ms / detect_ms:.2f}")
    print(f"The verdicts differ for {mismatch_count} people.")


def measure_polling(args: argparse.Namespace) -> None:
    """Prints the median latency and the size of the screen's requests. It alternates between two running services."""
    log_sizes = [(_SMALL_LOG_SIZE, _SMALL_LOG_SIZE // 2), (args.log_people, args.open_cases)]
    with contextlib.ExitStack() as resources:
        services = [resources.enter_context(run_service(args.model, args.fast, *log_size)) for log_size in log_sizes]
        clients = [resources.enter_context(_create_client(service.url)) for service in services]
        for path in _POLLED_PATHS:
            durations_s: list[list[float]] = [[] for _ in clients]
            for _, (client, client_durations_s) in itertools.product(
                range(_POLL_COUNT), zip(clients, durations_s, strict=True)
            ):
                start_s = time.perf_counter()
                client.get(path).raise_for_status()
                client_durations_s.append(time.perf_counter() - start_s)
            for (person_count, open_case_count), client, client_durations_s in zip(
                log_sizes, clients, durations_s, strict=True
            ):
                print(
                    f"GET {path}, {open_case_count:,} open cases among {person_count:,} people: "
                    f"{1000 * statistics.median(client_durations_s):.2f} ms, {len(client.get(path).content):,} bytes"
                )


def run_load_test(args: argparse.Namespace) -> None:
    """Runs closed-loop clients, kills the service with SIGKILL, and counts the responses that the log is missing."""
    people = load_people(args.scans, args.people)
    verdict_by_id = {}

    def send_requests(client: httpx.Client, indices: range) -> None:
        for index in indices:
            screening_id = f"p{index}"
            verdict_by_id[screening_id] = _post_screening(client, people[index % len(people)], screening_id)["verdict"]

    with run_service(args.model, args.fast) as service, contextlib.ExitStack() as resources:
        clients = [resources.enter_context(_create_client(service.url)) for _ in range(args.clients)]
        chunk_size = max(1, args.requests // 10)
        start_s = time.perf_counter()
        for chunk_start in range(0, args.requests, chunk_size):
            indices = range(chunk_start, min(chunk_start + chunk_size, args.requests))
            indices_by_client = [indices[offset :: args.clients] for offset in range(args.clients)]
            with ThreadPoolExecutor(args.clients) as pool:
                list(pool.map(send_requests, clients, indices_by_client))
            memory_mib = _get_metric(clients[0], "process_resident_memory_bytes") / 2**20
            print(f"{len(verdict_by_id):,} responses, {memory_mib:.0f} MiB", flush=True)
        throughput = len(verdict_by_id) / (time.perf_counter() - start_s)
        batch_count = _get_metric(clients[0], "thz_batch_people_count")
        mean_batch_size = _get_metric(clients[0], "thz_batch_people_sum") / batch_count
        service.process.kill()
        service.process.wait()
        with ScreeningLog(service.log_file) as log:
            rows = csv.DictReader(io.StringIO("".join(log.iter_csv_chunks())))
            logged_verdict_by_id = {row["id"]: row["verdict"] for row in rows}
    lost_count = sum(logged_verdict_by_id.get(key) != verdict for key, verdict in verdict_by_id.items())
    print(
        f"{throughput:.0f} people/s, {mean_batch_size:.1f} per batch. "
        f"The log has {len(logged_verdict_by_id):,} screenings; {lost_count} responses are missing from it."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=("request", "polling", "load"))
    parser.add_argument("--scans", type=Path, metavar="DIR", help="default: synthetic scans")
    parser.add_argument("--model", metavar="RUN", help="default: the shipped model")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--people", type=int, default=50, help="the number of distinct people")
    parser.add_argument("--log-people", type=int, default=100_000, help="the screenings that the large log starts with")
    parser.add_argument("--open-cases", type=int, default=1000, help="how many of those are open cases")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    restart_with_huge_pages()  # so that `detect` has the same allocator settings as the service
    set_up_process()
    if args.benchmark == "request":
        measure_request_latency(args)
    elif args.benchmark == "polling":
        measure_polling(args)
    else:
        run_load_test(args)


if __name__ == "__main__":
    main()
