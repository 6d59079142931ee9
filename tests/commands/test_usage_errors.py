import pytest

from tests.support import run_python
from thz_jax.__main__ import COMMANDS


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("thz_jax.train --config=hem --workdir={}/run", "the public dataset is missing"),
        ("thz_jax.train --config=hem --workdir={0}/run --config.data.source {0}/absent", "absent does not exist"),
        ("thz_jax.train --config=hem --workdir={}/run --config.hem.ratio=2", "hem.ratio"),
        ("thz_jax.train --config=hem --epochs=2", "unknown argument --epochs"),
        ("thz_jax.predict --model={0} --out={0}/out scan.png", "not a run directory"),
        ("thz_jax predict --plugin={0}/mine.py --out={0}/out scan.png", "mine.py failed"),
        ("thz_jax perdict", "invalid choice"),
        ("tfds_thz inspect {}", "holds no image"),
    ],
)
def test_usage_error_prints_short_message_without_traceback(tmp_path, command_line, expected_message):
    result = run_python("-m", *(arg.format(tmp_path) for arg in command_line.split()))
    assert result.returncode in (1, 2)
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr
    assert len(result.stderr) < 700
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_example_and_imports_neither_jax_nor_tfds(name):
    result = run_python("-X", "importtime", "-m", "thz_jax", name, "--help")
    assert f"example:\n  python -m thz_jax.{name} " in result.stdout
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not {"jax", "tensorflow_datasets"} & imported_modules
