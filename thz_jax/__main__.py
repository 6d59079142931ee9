"""Detects objects concealed under clothing in terahertz body scans. `thz COMMAND --help` describes a command."""

import argparse
import importlib
import sys
from typing import NoReturn

import thz_jax
from thz_jax.cli.arguments import run_command

COMMANDS = {
    "predict": "detect objects and print a verdict for each scan",
    "serve": "run the HTTP screening service and its operator page",
    "train": "train a detector, or resume a run",
    "evaluate": "evaluate a model or a detections file on labelled scans",
    "calibrate": "set a new alarm threshold from scans of people who carry nothing",
    "compare": "evaluate several detectors side by side",
    "sweep": "train variants of a config over several seeds, and compare them",
    "crossval": "cross-validate a config on unseen subjects",
    "combine": "combine several models into an ensemble",
    "audit": "list likely annotation errors in a dataset",
    "export": "export a model to ONNX or StableHLO",
}


def main(argv: list[str] | None = None) -> NoReturn:
    """Dispatches to the module of the command that the first argument names."""
    args = sys.argv[1:] if argv is None else argv
    if not args or args[0] not in COMMANDS:
        parser = argparse.ArgumentParser("thz", description=__doc__, allow_abbrev=False)
        parser.add_argument("--version", action="version", version=f"thz-jax {thz_jax.__version__}")
        subparsers = parser.add_subparsers(metavar="COMMAND", required=True, title="commands")
        for name, description in COMMANDS.items():
            subparsers.add_parser(name, help=description)
        parser.parse_args(args or ["--help"])
        parser.error("COMMAND must be the first argument")
    run_command(lambda: importlib.import_module(f"thz_jax.{args[0]}").main(args[1:]))


if __name__ == "__main__":
    main()
