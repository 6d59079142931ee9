"""The test environment, and the fixtures that all test packages share."""

import os
import signal
import tempfile
from pathlib import Path

# These variables must be set before TFDS and JAX are imported. Subprocesses inherit them.
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="thz-tests-")
# pytest-xdist workers inherit the controller's directory, so they share everything that `build_once` creates.
SHARED_DIRECTORY = Path(os.environ.setdefault("THZ_TEST_SHARED", _TEMPORARY_DIRECTORY.name))
os.environ["TFDS_DATA_DIR"] = str(SHARED_DIRECTORY / "tfds")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ.setdefault("THZ_TEST_CACHE", str(SHARED_DIRECTORY / "xla"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the test processes share one GPU
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # also resolves precision="auto" to float32 on every CPU
# The tiny networks take longer to compile than to run, and these flags reduce the compile time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1")

if "PYTEST_XDIST_WORKER" in os.environ:  # one core per worker: oversubscribed thread pools are very slow
    os.environ.update(PJRT_NPROC="1", OPENBLAS_NUM_THREADS="1")

# A shell's background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

import filelock  # noqa: E402
import pytest  # noqa: E402

from tests.support import train_tiny_model, write_files  # noqa: E402
from tfds_thz import synthetic  # noqa: E402
from thz_jax.cli.arguments import reduce_gc_frequency  # noqa: E402
from thz_jax.cli.runtime import set_up_process  # noqa: E402

set_up_process()
reduce_gc_frequency()

QUICK_TEST_DIRECTORIES = ("tests/dataset/", "tests/metrics/", "tests/ops/", "tests/screening/")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: trains no model; these tests take about a minute in total")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the quick tests, and schedules their directories last so that the workers finish at the same time."""
    for item in items:
        if item.nodeid.startswith(QUICK_TEST_DIRECTORIES) and "run" not in item.fixturenames:
            item.add_marker(pytest.mark.quick)
    items.sort(key=lambda item: item.nodeid.startswith(QUICK_TEST_DIRECTORIES))


def build_once(name, build):
    """Calls `build(directory)` once across all workers, and returns that directory."""
    directory = SHARED_DIRECTORY / name / name
    done_marker = SHARED_DIRECTORY / f"{name}.done"
    with filelock.FileLock(SHARED_DIRECTORY / f"{name}.lock"):
        if not done_marker.exists():
            build(directory)
            done_marker.touch()
    return directory


@pytest.fixture(scope="session")
def voc():
    """A synthetic VOC dataset with 36 train, 12 val and 12 test scans."""
    return build_once("voc", lambda directory: write_files(directory, synthetic.generate_voc_files(30)))


@pytest.fixture(scope="session")
def run(voc):
    """The directory of a finished run with two mining rounds. A test that modifies it must use a copy."""
    return build_once("tiny", lambda directory: train_tiny_model(voc, directory))
