from tests.support import run_python

COMMAND_SCRIPT = """
from pathlib import Path
from thz_jax.cli.arguments import run_command
from thz_jax.cli.runtime import set_up_process

def main():
    import jax, numpy as np

    set_up_process()
    for _ in range(2):
        print(jax.jit(lambda x: 2 * x)(np.float32(3)))
        # Truncate the entry, as a process does that is killed while writing it.
        (entry,) = Path(jax.config.jax_compilation_cache_dir).glob("*-cache")
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])

run_command(main)
"""


def test_command_recompiles_program_whose_cache_entry_is_corrupt(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    result = run_python("-c", COMMAND_SCRIPT)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["6.0", "6.0"]
    assert "Error reading persistent compilation cache entry" in result.stderr
