"""Uploads as real HTTP clients send them."""

import io
import tempfile

import numpy as np
import pytest
import uvicorn.protocols.http.auto
from PIL import Image

from tests.service.conftest import CLEAR_SCAN, FORM_HEADERS, encode_form, wait_until

BOTH_VIEWS_FORM = encode_form(front=CLEAR_SCAN, back=CLEAR_SCAN)


def encode_blank_png(width, height):
    buffer = io.BytesIO()
    Image.new("1", (width, height)).save(buffer, "PNG")
    return buffer.getvalue()


def test_large_part_without_a_file_name_arrives_unchanged_and_stays_in_memory(start_service, model, monkeypatch):
    for function_name in ("TemporaryFile", "NamedTemporaryFile", "mkstemp"):
        monkeypatch.setattr(tempfile, function_name, None)
    scan = np.random.default_rng(0).bytes(3 * 2**20)
    client = start_service()
    assert client.post("/screenings", content=encode_form(front=scan), headers=FORM_HEADERS).status_code == 200
    assert client.post_screening(front=scan).status_code == 200
    assert model.batches == [[scan], [scan]]


def test_form_is_parsed_at_any_chunk_size_and_rejected_at_any_cut(start_service, model):
    client = start_service()
    for cut_index in range(0, len(BOTH_VIEWS_FORM) - len(b"--\r\n") + 1, 3):
        response = client.post("/screenings", content=BOTH_VIEWS_FORM[:cut_index], headers=FORM_HEADERS)
        assert response.status_code == 400, cut_index
    assert model.batches == []
    chunks = (bytes([byte]) for byte in BOTH_VIEWS_FORM.rstrip())
    assert client.post("/screenings", content=chunks, headers=FORM_HEADERS).json()["verdict"] == "clear"


def test_offer_of_http2_keeps_the_body_whichever_parser_is_installed(start_service, monkeypatch):
    monkeypatch.setattr(uvicorn.protocols.http.auto, "AutoHTTPProtocol", None)  # httptools, where that is installed
    java_headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    client = start_service()
    for _ in range(2):
        response = client.post("/screenings", content=BOTH_VIEWS_FORM, headers=FORM_HEADERS | java_headers)
        assert response.json()["verdict"] == "clear"


def test_idle_connection_is_kept_for_the_documented_hour(start_service):
    assert start_service().service._server.config.timeout_keep_alive == 3600


def test_scan_above_16_times_the_model_pixels_is_rejected_by_its_header(start_service, model):
    client = start_service()
    height, width = model.card.input_hw
    response = client.post_screening(front=CLEAR_SCAN, back=encode_blank_png(4 * width, 4 * height + 1))
    assert (response.status_code, model.batches) == (413, [])
    assert f"back has {4 * width} × {4 * height + 1} pixels" in response.json()["detail"]
    assert client.get("/health").json()["warnings"] == []
    assert client.post_screening(front=encode_blank_png(4 * width, 4 * height)).status_code == 200


def test_stalled_uploads_fail_the_health_check_while_they_hold_all_slots(start_service):
    client = start_service(max_waiting=2)
    with client.start_upload(b"--b\r\n"), client.start_upload(b""):
        wait_until(lambda: client.get("/health").status_code == 503)
        assert client.get_metric('thz_warning{kind="busy"}') == 1
        assert client.post_screening(front=CLEAR_SCAN).status_code == 503
    wait_until(lambda: client.get("/health").status_code == 200)


@pytest.mark.parametrize("setting", ["upload_timeout_s", "timeout_s"])
def test_stalled_upload_gets_408_and_frees_its_slot(start_service, setting):
    client = start_service(max_waiting=1, **{setting: 0.2})
    with client.start_upload(b"--b\r\n") as connection:
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")
    assert client.get("/health").status_code == 200
    assert client.get_screen()["message"] == "The scans did not arrive in time"
    assert client.list_open_labels() == ["No. R1"]
