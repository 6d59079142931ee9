from types import SimpleNamespace

import pytest

import thz_jax
from tests.commands.watch_harness import WatchHarness
from thz_jax.screening.watch import directory_poller, file_tracker


@pytest.fixture(scope="session")
def scan_results(run, voc):
    """The `ScanResult` of each synthetic scan, by ascending score."""
    return sorted(thz_jax.load(run).detect(voc / "JPEGImages"), key=lambda result: result.scores.max(initial=0))


@pytest.fixture(scope="session")
def examples(scan_results):
    """The `ScanResult`s of a scan that raises an alarm and of one that does not."""
    alarm_result = scan_results[-1]
    clear_result = scan_results[0]
    assert len(alarm_result.alarms) and not len(clear_result.alarms)
    return alarm_result, clear_result


@pytest.fixture(scope="session")
def clear_pngs(scan_results):
    """The content of six distinct scans that are clear."""
    clear_results = [result for result in scan_results if result.verdict == "clear"]
    assert len(clear_results) >= 6
    return [result.path.read_bytes() for result in clear_results[:6]]


@pytest.fixture
def harness(tmp_path, monkeypatch):
    """A `WatchHarness` in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    harness = WatchHarness()
    for module in (directory_poller, file_tracker):
        monkeypatch.setattr(module, "_BACKOFF_FACTOR", 0)  # so that no result depends on the machine's speed
    monkeypatch.setattr(file_tracker, "time", SimpleNamespace(time=lambda: harness.now_s))
    return harness
