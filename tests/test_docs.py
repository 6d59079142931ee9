"""The manual's links, flags and config fields exist, and its notebook runs."""

import importlib
import json
import re
import shlex
from pathlib import Path

import pytest

from thz_jax.cli.flags import parse_config_overrides
from thz_jax.config import load_config, resolve_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "thz_jax/shipped/MODEL_CARD.md", *sorted(ROOT.glob("docs/*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@parametrize_pages
def test_links_and_script_paths_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{file}#{anchor}"
    assert [name for name in re.findall(r"\bscripts/[\w/.]*\w", text) if not (ROOT / name).exists()] == []


@parametrize_pages
def test_documented_flags_and_config_fields_exist(page, capsys):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", " ")
    for command, line in re.findall(r'(?:\bthz |-m thz_jax\.)(\w+) ([^\n"]*)', blocks):
        with pytest.raises(SystemExit):
            importlib.import_module(f"thz_jax.{command}").main(["--help"])
        known, words = set(re.findall(r"--[\w-]+", capsys.readouterr().out)), shlex.split(line, comments=True)
        flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
        assert {flag for flag in flags if not flag.startswith("--config.")} <= known, line
        if (config := flags.get("--config", "mine.py")) != "mine.py":
            fields = parse_config_overrides(None, [word for word in words if word.startswith("--config.")])
            resolve_settings(load_config(Path(config).stem), fields)


def test_tutorial_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for cell in json.loads((ROOT / "docs/tutorial.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    assert namespace["metrics"]["voc"]["map"] > 0.7 and len(namespace["result"].alarms)
