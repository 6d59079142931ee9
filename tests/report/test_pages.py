import base64
import csv
import json
import re

import lxml.html
import pytest
from lxml import etree

from tests.support import make_tiny_settings, write_files
from tfds_thz.files.csv_io import read_csv, write_csv
from tfds_thz.synthetic import build_annotation_xml, generate_voc_files
from thz_jax import evaluate
from thz_jax.data.dataset import open_dataset
from thz_jax.evaluation.evaluator import evaluate_predictions
from thz_jax.evaluation.predictions import load_predictions
from thz_jax.metrics.error_analysis import Recall
from thz_jax.report.glossary import METRIC_TITLES, make_delta_title
from thz_jax.report.history import RunHistory
from thz_jax.report.page import Table
from thz_jax.report.results import write_results
from thz_jax.report.summary import find_lowest_recall_group
from thz_jax.report.table_formats import format_latex, format_markdown

SCRIPT_TAG = "<script>alert(1)</script>"
SPREADSHEET_FORMULA = "=cmd($x$)"


def get_embedded_images(page):
    """Returns the media type prefix and the base64 content of each image."""
    return [image.get("src").split(";base64,") for image in page.iter("img")]


def test_report_is_self_contained_and_shows_no_scan(run):
    output_directory = run / "eval" / "val"
    page = lxml.html.parse(str(output_directory / "report.html"))
    assert not page.xpath("//script | //link | //*[@href]")
    assert page.xpath("//h1/text()") == [f"Evaluation of {run.name} on the val split"]
    section_titles = page.xpath("//h2/text()")
    assert section_titles[0] == "Carriers caught"
    assert "Training" in section_titles
    figures = [base64.b64decode(content) for _, content in get_embedded_images(page)]
    assert sorted(figures) == sorted(path.read_bytes() for path in (output_directory / "figures").iterdir())
    assert not any(etree.fromstring(figure).xpath("//*[local-name() = 'image']") for figure in figures)


def test_gallery_is_written_only_on_request_and_starts_with_warning(run, voc, tmp_path):
    assert not list(run.rglob("gallery.html"))
    dataset = open_dataset(make_tiny_settings(voc).data)
    predictions = load_predictions(run / "eval/val/detections.json", dataset, "val")
    result = evaluate_predictions(predictions, dataset.classes, dataset.split_kind)
    write_results(result, dataset, tmp_path, run, gallery=True)
    page = lxml.html.parse(str(tmp_path / "gallery.html"))
    assert "bodies and faces" in page.find("body")[0].text
    assert "Mining round 2: the hardest scans" in page.xpath("//h2/text()")
    assert {media_type for media_type, _ in get_embedded_images(page)} == {"data:image/jpeg"}


def test_shareable_files_contain_no_subject_scan_id_or_local_path(run, voc):
    output_directory = run / "eval" / "val"
    private_pattern = rf"\b[MF][123]\b|S_P_|{re.escape(str(run.parent))}|{re.escape(str(voc))}"
    for pattern in ("report.html", "metrics.json", "tables/*", "figures/*"):
        paths = list(output_directory.glob(pattern))
        assert paths, pattern
        for path in paths:
            text = re.sub(r"base64,[^\"]*", "", path.read_text())
            assert not re.search(private_pattern, text), path
    assert read_csv(output_directory / "tables/recall_by_subject.csv")[0]["subject"].startswith("person ")


def test_report_summary_matches_metrics_file(run):
    output_directory = run / "eval" / "val"
    page = lxml.html.parse(str(output_directory / "report.html"))
    operating_point = json.loads((output_directory / "metrics.json").read_text())["operating_point"]
    summary = " ".join(page.xpath("//*[@class='summary']/p/text()"))
    counts = [(int(count), int(total)) for count, total in re.findall(r"(\d+) of the (\d+)", summary)]
    (detected_count, threat_count), (alarm_count, clean_count) = counts
    assert detected_count / threat_count == operating_point["pd"]
    assert alarm_count / clean_count == operating_point["pfa"]
    assert threat_count + clean_count == 12
    assert f"to {operating_point['pfa_ci95'][1]:.1%}" in summary
    assert f"on {clean_count} clean val scans, too few" in operating_point["note"]
    assert operating_point["note"] in summary
    assert "kitchen knife (KK)" in page.xpath("//td/text()")
    assert read_csv(output_directory / "tables/classes.csv")[1]["class"] == "KK"


def test_loss_terms_are_read_from_history():
    rows = [{"step": "1", "loss": "3", "loss_box": ""}, {"step": "2", "loss": "2", "loss_box": "0.5"}]
    assert RunHistory(rows).get_loss_terms() == {"box": ([2], [0.5])}
    assert RunHistory([{"step": "1", "loss": "3"}]).get_loss_terms() == {}


def test_user_supplied_names_are_escaped_in_html_svg_and_csv(tmp_path):
    stem = "<img src=x onerror=alert(1)>"
    files = {
        f"{stem}.png": next(iter(generate_voc_files(1).values())),
        f"{stem}.xml": build_annotation_xml([(SCRIPT_TAG, (1, 1, 20, 20)), (SPREADSHEET_FORMULA, (30, 30, 60, 60))]),
        "test.txt": stem,
    }
    source = write_files(tmp_path / "voc", files)
    detections_path = tmp_path / "<script>.json"
    detections_path.write_text("[]")
    output_directory = tmp_path / "out"
    evaluate.main(
        [
            f"--detections={detections_path}",
            f"--source={source}",
            f"--classes={SCRIPT_TAG},{SPREADSHEET_FORMULA}",
            f"--out={output_directory}",
            "--gallery",
        ]
    )
    for file_name, expected_text in (("report.html", SCRIPT_TAG), ("gallery.html", stem)):
        page = lxml.html.parse(str(output_directory / file_name))
        assert not page.xpath("//script | //*[@onerror]")
        assert expected_text in page.getroot().text_content()
    assert SPREADSHEET_FORMULA in etree.parse(str(output_directory / "figures/radar.svg")).xpath("//text()")
    rows = [row for path in output_directory.glob("tables/*") for row in csv.reader(path.read_text().splitlines())]
    cells = {cell for row in rows for cell in row}
    assert f"'{SPREADSHEET_FORMULA}" in cells
    assert SPREADSHEET_FORMULA not in cells
    assert json.loads((output_directory / "metrics.json").read_text())["image_level"]["pfa"] is None


def test_user_supplied_names_are_escaped_in_markdown_and_latex():
    table = Table("t", ["variant"], [[r"[a]_ b_c|<i> 5% \input{x} 1e-5"]])
    assert format_markdown(table).splitlines()[2] == r"| \[a\]\_ b_c\|\<i\> 5% \\input{x} 1e-5 |"
    assert format_latex(table).splitlines()[4] == (
        r"{[}a{]}\_ b\_c\textbar{}\textless{}i\textgreater{} 5\% \textbackslash{}input\{x\} 1e-5 \\"
    )


def test_csv_keeps_stored_keys_where_displayed_titles_differ():
    table = Table("t", [METRIC_TITLES["map_without_md"], make_delta_title("map_without_md")], [[0.5, 0.25]])
    assert table.to_csv().splitlines() == ["mAP without MD,Δ mAP without MD", "50.0,25.0"]
    assert table.to_text().splitlines()[0] == "| mAP excluding metal dagger | Δ mAP excluding metal dagger |"


@pytest.mark.parametrize("text", ["=1", "+1", "-1", "@a", "\t=1", "'quoted"])
def test_csv_escapes_formulas_and_round_trips(tmp_path, text):
    write_csv(tmp_path / "a.csv", ["text", "number"], [[text, -1.5]])
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == f"'{text},-1.5"
    assert read_csv(tmp_path / "a.csv") == [{"text": text, "number": "-1.5"}]


def test_lowest_recall_group_ignores_single_miss_in_rare_group():
    assert find_lowest_recall_group({"rare": Recall(0, 1), "weak": Recall(5, 20), "good": Recall(90, 100)}) == "weak"
    assert find_lowest_recall_group({"a": Recall(1, 1), "b": Recall(20, 20)}) is None
