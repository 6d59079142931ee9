"""Worker processes import this module for `get_item_and_pid`, so it must not import JAX."""

import io
import itertools
import os
import signal
import struct
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import loky
import psutil
import pytest

from thz_jax.data import prefetch
from thz_jax.data.prefetch import prefetch_map, prefetch_map_in_processes

UNGUARDED_SCRIPT = """
import itertools, sys, time
import numpy as np
from thz_jax.data import prefetch
from thz_jax.inference.preprocessing import Preprocessor
from thz_jax.quality.input_validation import InputValidator

print("started")
prefetch._STARTUP_CALL_COUNT = 1
prefetch._get_default_worker_count = lambda: 2
scan = np.random.default_rng(0).integers(0, 256, (880, 335), np.uint8)
preprocess = Preprocessor(2, InputValidator.from_defaults(scan.shape), scan.shape).load_and_preprocess
worker_results = []
for _ in prefetch.prefetch_map_in_processes(preprocess, itertools.repeat(scan, 2000), worker_results.append):
    if worker_results:
        break
    time.sleep(0.05)
network_input = worker_results[0].network_input
print("jax" in sys.modules, np.array_equal(network_input.images.pixels, scan))
print(network_input.cause == preprocess(scan).network_input.cause != "")
"""

ENDLESS_SCRIPT = """
import itertools, os, time
from thz_jax.data import prefetch

prefetch._STARTUP_CALL_COUNT = 1
prefetch._get_default_worker_count = lambda: 2
try:
    for pid in prefetch.prefetch_map_in_processes(eval, itertools.repeat("__import__('os').getpid()")):
        if pid != os.getpid():
            print(pid, flush=True)
        time.sleep(0.05)
except KeyboardInterrupt:
    pass
"""


def get_item_and_pid(parent_pid, item):
    """Returns (item, pid). In a worker, the items "raise", "crash" and "crash while sending" do as they say."""
    if os.getpid() != parent_pid:
        if item == "raise":
            raise ValueError
        if item == "crash while sending":
            send_truncated_result()
        if item.startswith("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
    return item, os.getpid()


def send_truncated_result():
    """Leaves loky's result pipe as a worker does that is killed during a large write."""
    frame = sys._getframe()
    while "result_queue" not in frame.f_locals:
        frame = frame.f_back
    result_queue = frame.f_locals["result_queue"]
    result_queue._wlock.acquire()
    os.write(result_queue._writer.fileno(), struct.pack("!i", 2**20) + b"truncated")
    time.sleep(0.2)  # the parent starts to read the message


@pytest.fixture
def open_stream(monkeypatch):
    monkeypatch.setattr(prefetch, "_STARTUP_CALL_COUNT", 1)
    monkeypatch.setattr(prefetch, "_LIVENESS_CHECK_INTERVAL_S", 0.1)
    monkeypatch.setattr(prefetch, "_get_default_worker_count", lambda: 2)
    function = partial(get_item_and_pid, os.getpid())
    return lambda items: prefetch_map_in_processes(function, items, is_failure=lambda result: result[0] == "fail")


def wait_for_worker_pid(stream):
    for _, pid in stream:
        if pid != os.getpid():
            return pid
        time.sleep(0.05)
    raise AssertionError("no result came from a worker process")


def test_prefetch_map_is_ordered_and_reads_a_bounded_number_of_items_ahead():
    items = itertools.count()
    assert list(itertools.islice(prefetch_map(str, items, thread_count=2), 3)) == ["0", "1", "2"]
    assert next(items) == 3 + 2 * prefetch._PREFETCHED_ITEMS_PER_THREAD


def test_script_without_main_guard_runs_once_and_preprocessing_does_not_import_jax(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("started\nFalse True\nTrue\n", "")


@pytest.mark.parametrize(
    "special_items",
    [["fail", io.BytesIO(), "raise", "raise", "raise"], ["crash"], ["crash while sending"]],
    ids=["failure", "dead worker", "truncated result"],
)
def test_items_that_workers_cannot_process_are_computed_locally_in_order(open_stream, special_items):
    queued_items = []
    stream = open_stream(queued_items.pop(0) if queued_items else "plain" for _ in range(2000))
    worker_pid = wait_for_worker_pid(stream)
    queued_items += special_items
    assert [result for result in stream if result[0] != "plain"] == [(item, os.getpid()) for item in special_items]
    assert not psutil.pid_exists(worker_pid)


def test_workers_exit_when_the_stream_is_closed(open_stream):
    stream = open_stream(itertools.repeat("plain", 2000))
    worker_pid = wait_for_worker_pid(stream)
    stream.close()
    with pytest.raises(OSError):
        os.kill(worker_pid, 0)


@pytest.mark.parametrize("stop_method", ["SIGKILL to the parent", "SIGINT to the group"])
def test_workers_exit_with_a_parent_that_has_no_main_file(stop_method):
    """`python -c` has no file for `__main__`, like a notebook kernel's cells."""
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS_SCRIPT],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        try:
            worker_pid = int(parent.stdout.readline())
            children = psutil.Process(parent.pid).children()
            assert worker_pid in [child.pid for child in children]
            if stop_method == "SIGKILL to the parent":
                parent.kill()
            else:
                os.killpg(parent.pid, signal.SIGINT)
            _, stderr = parent.communicate(timeout=60)
        finally:
            parent.kill()
    _, remaining_children = psutil.wait_procs(children, timeout=1)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining_children)
    if stop_method == "SIGINT to the group":
        assert (parent.returncode, stderr) == (0, "")


@pytest.mark.parametrize("obstacle", ["missing interpreter", "no semaphores"])
def test_threads_do_the_work_if_no_process_can_start(open_stream, monkeypatch, tmp_path, obstacle):
    def raise_os_error(**_):
        raise OSError(38, "Function not implemented")

    if obstacle == "missing interpreter":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    else:
        monkeypatch.setattr(loky, "ProcessPoolExecutor", raise_os_error)
    assert list(open_stream("scans")) == [(letter, os.getpid()) for letter in "scans"]


def test_short_stream_starts_no_process(monkeypatch):
    pool_arguments = []
    monkeypatch.setattr(loky, "ProcessPoolExecutor", lambda **arguments: pool_arguments.append(arguments))
    assert list(prefetch_map_in_processes(str.upper, "scan" * 50)) == list("SCAN" * 50)
    assert not pool_arguments


@pytest.mark.parametrize(("call_s", "idle_s", "expected_pool_count"), [(0.2, 0, 1), (0.001, 0, 1), (0.02, 0.1, 0)])
def test_processes_start_only_if_reading_is_the_bottleneck(monkeypatch, call_s, idle_s, expected_pool_count):
    clock = SimpleNamespace(now_s=0.0, perf_counter=lambda: clock.now_s)
    monkeypatch.setattr(prefetch, "time", clock)

    def advance_clock(item):
        clock.now_s += call_s

    offloader = prefetch._ProcessOffloader(advance_clock, lambda _: False, worker_count=2)
    started_pools = []
    monkeypatch.setattr(offloader, "_start_pool", lambda: started_pools.append(clock.now_s))
    for _ in range(600):
        offloader("scan")
        clock.now_s += idle_s
    assert len(started_pools) == expected_pool_count
