"""Runs all checks and benchmarks that need a GPU or TPU, the most important first. Run it again to resume.

The output of each step is written to OUT/STEP.md, and that of all steps to OUT/results.md, as Markdown for the docs.
The benchmark requires the torch extra. Arguments of the form --config.FIELD=VALUE are passed to the training runs.
"""

import argparse
import subprocess
import sys
from pathlib import Path

SCRIPTS_DIRECTORY = Path(__file__).parent
PRINT_DEVICES_CODE = (
    "import jax; print(f'JAX {jax.__version__}: {jax.device_count()} × {jax.devices()[0].device_kind}')"
)


def build_steps(source: Path, output_directory: Path, overrides: list[str]) -> dict[str, list[str | Path]]:
    """Returns the Python interpreter's arguments for each step, by step name."""

    def build_sweep_args(config: str, *other_configs: str) -> list[str | Path]:
        return [
            "-m",
            "thz_jax.sweep",
            f"--config={config}",
            f"--workdir={output_directory / config}",
            f"--config.data.source={source}",
            *overrides,
            "--seeds=0",
            "--test",
            *(f"--vary=config={other_config}" for other_config in other_configs),
        ]

    benchmarks = SCRIPTS_DIRECTORY / "benchmarks"
    return {
        "install": ["-c", PRINT_DEVICES_CODE],
        "hem": build_sweep_args("hem", "hem_control"),
        "hem_single_class": build_sweep_args("hem_single_class"),
        "against_cpu": [SCRIPTS_DIRECTORY / "checks/against_cpu.py"],
        "benchmark": [benchmarks / "against_torchvision.py", f"--out={output_directory / 'benchmark.json'}"],
        "files_to_boxes": [benchmarks / "files_to_boxes.py", source, f"--model={output_directory / 'hem/base/seed_0'}"],
        "other_detectors": build_sweep_args("yolov3", "yolov4", "frcnn_ohem"),
    }


def run_step(name: str, python_args: list[str | Path], result_path: Path) -> bool:
    """Runs a step and returns True if it succeeds. Its stdout then goes to `result_path`, and otherwise to stderr."""
    print(f"== {name}", file=sys.stderr)
    process = subprocess.run([sys.executable, *python_args], stdout=subprocess.PIPE)
    if process.returncode:
        sys.stderr.buffer.write(process.stdout)
        return False
    result_path.write_bytes(process.stdout)
    return True


def main() -> None:
    step_names = list(build_steps(source=Path(), output_directory=Path(), overrides=[]))
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--source", type=Path, required=True, metavar="VOC_DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator"))
    parser.add_argument("--skip", nargs="+", default=[], choices=step_names, help="the steps to skip")
    args, overrides = parser.parse_known_args()

    args.out.mkdir(parents=True, exist_ok=True)
    sections = []
    failed_steps = []
    for name, python_args in build_steps(args.source, args.out, overrides).items():
        result_path = args.out / f"{name}.md"
        is_pending = not result_path.exists() and name not in args.skip
        if is_pending and not run_step(name, python_args, result_path):
            failed_steps.append(name)
        content = result_path.read_bytes() if result_path.exists() else b"not measured\n"
        sections.append(f"## {name}\n\n".encode() + content)
        (args.out / "results.md").write_bytes(b"\n".join(sections))
    print(f"Results: {args.out / 'results.md'}")
    if failed_steps:
        sys.exit(f"error: these steps failed, with the messages above: {', '.join(failed_steps)}")


if __name__ == "__main__":
    main()
