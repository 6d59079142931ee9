import platform
from importlib.util import find_spec

import pytest

from tests.support import run_python

COMMAND_SCRIPT = """
import os, sys
sys.path.append(sys.argv[1])
from thz_jax.cli.arguments import run_command
run_command(lambda: print("hugetlb=1" in os.environ.get("GLIBC_TUNABLES", "")))
"""


@pytest.fixture
def script_path(tmp_path, monkeypatch):
    """A command that prints whether huge pages are enabled. Its argument is appended to `sys.path`."""
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    path = tmp_path / "command.py"
    path.write_text(COMMAND_SCRIPT)
    return path


@pytest.mark.parametrize("installed_package", ["unrelated", "jax_plugins", "libtpu"])
def test_command_enables_huge_pages_only_without_accelerator(script_path, installed_package):
    (script_path.parent / installed_package).mkdir()
    is_glibc_cpu_host = platform.libc_ver()[0] == "glibc" and not (find_spec("jax_plugins") or find_spec("libtpu"))
    result = run_python(script_path, script_path.parent)
    assert result.stdout.strip() == str(is_glibc_cpu_host and installed_package == "unrelated")
    assert result.stderr == ""


def test_host_program_of_embedded_command_is_not_restarted(script_path):
    code = f"import runpy, sys; print('once', flush=True); runpy.run_path({str(script_path)!r}, run_name='__main__')"
    assert run_python("-c", code, script_path.parent).stdout.split() == ["once", "False"]
