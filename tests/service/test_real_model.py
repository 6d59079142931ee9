"""The service with a trained model, through `start_service` and through `thz serve`."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax.monitoring
import pytest

import thz_jax
from tests.service.conftest import TOKEN, FakeModel, create_client, wait_until
from tests.support import make_environment
from thz_jax import serve
from thz_jax.api import serving
from thz_jax.inference import programs
from thz_jax.screening.log import ScreeningLog


@pytest.fixture(scope="module")
def people(voc):
    """The file contents of 12 people's scans, by view name."""
    front_files = sorted(voc.glob("JPEGImages/*_front_*"))[:12]
    return [
        {view: file.with_name(file.name.replace("front", view)).read_bytes() for view in ("front", "back")}
        for file in front_files
    ]


@pytest.fixture(autouse=True)
def restore_sighup_handler():
    handler = signal.getsignal(signal.SIGHUP)
    yield
    signal.signal(signal.SIGHUP, handler)


@contextlib.contextmanager
def run_serve_command(model, working_directory):
    """Runs `thz serve` in a subprocess, and yields the process and an authorized client once it is ready."""
    command = [sys.executable, "-m", "thz_jax", "serve", f"--model={model}", "--port=0", "--views=front"]
    environment = make_environment() | {"THZ_TOKEN": TOKEN}
    with subprocess.Popen(
        command, cwd=working_directory, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(match[1] for line in process.stderr if (match := re.match(r"Ready.* (http\S+)\.", line)))
            with create_client(url, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
                yield process, client
        finally:
            process.kill()


def test_service_matches_direct_inference_and_compiles_only_at_startup(run, people, tmp_path):
    incomplete_person = {"front": people[0]["front"]}
    truncated_person = {"front": people[1]["front"][:900], "back": people[1]["back"]}
    unbatched_people = [incomplete_person, truncated_person, people[2]]
    people = people[3:]
    scans = [scan for person in people + unbatched_people for scan in person.values()]
    expected_results = list(thz_jax.load(run).judge(scans))
    assert {result.verdict for result in expected_results} >= {"ALARM", "clear", "UNREADABLE"}
    programs.get_shared_programs.cache_clear()  # so that the service compiles, whichever tests ran before
    jax_events = []

    def record_event(event, *_, **__):
        jax_events.append(event)

    log_file = tmp_path / "log"
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        with thz_jax.start_service(run, port=0, log=log_file) as service, create_client(service.url) as client:
            assert any("compile" in event for event in jax_events)
            jax_events.clear()
            with ThreadPoolExecutor(8) as pool:
                screenings = list(pool.map(lambda person: client.post_screening(**person).json(), people))
            screenings += [client.post_screening(**person).json() for person in unbatched_people]
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert jax_events == []

    views = [view for screening in screenings for view in screening["views"].values()]
    for view, expected_result in zip(views, expected_results, strict=True):
        expected = json.loads(expected_result.to_json())
        assert (view["verdict"], view["cause"]) == (expected["verdict"], expected["cause"])
        for alarm, expected_alarm in zip(view["alarms"], expected["alarms"], strict=True):
            assert alarm["name"] == expected_alarm["name"]
            assert alarm["box_xyxy"] == pytest.approx(expected_alarm["box_xyxy"], abs=0.1)
    assert b"IDAT" not in log_file.read_bytes()  # every PNG file contains this chunk type


def test_serve_command_loses_no_screening_on_sighup_sigkill_or_sigterm(run, people, tmp_path):
    model_file = shutil.copy(run / "model.safetensors", tmp_path / "lane.safetensors")
    scan = people[0]["front"]
    with run_serve_command(model_file, tmp_path) as (process, client):
        assert client.get("/health", headers={"Authorization": ""}).status_code == 401
        model_file.write_bytes(b"truncated copy")
        process.send_signal(signal.SIGHUP)
        assert wait_until(lambda: client.get_metric('thz_warning{kind="reload"}'))
        assert "corrupt" in client.get("/health").json()["warnings"][-1]
        screenings = [client.post_screening(f"p{number}", front=scan).json() for number in range(5)]
        process.kill()

    with run_serve_command(run, tmp_path) as (process, client):
        assert [client.get(f"/screenings/p{number}").json() for number in range(5)] == screenings

        def stream_form_with_sigterm():
            yield b'--b\r\nContent-Disposition: form-data; name="front"; filename="a"\r\n\r\n' + scan
            wait_until(lambda: client.get_metric("thz_waiting"))
            process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            yield b"\r\n--b--\r\n"

        headers = {"content-type": "multipart/form-data; boundary=b"}
        assert client.post("/screenings", content=stream_form_with_sigterm(), headers=headers).json()["number"] == 6
        assert process.wait(20) == 0
        assert "Traceback" not in process.stderr.read()
    with ScreeningLog(tmp_path / "screenings.sqlite") as log:
        assert len(list(log.iter_screenings())) == 6


def test_sighup_during_startup_reloads_once_the_service_runs(monkeypatch):
    service = mock.MagicMock()
    service.wait.side_effect = lambda: wait_until(lambda: service.reload.called)
    service.__exit__.return_value = False

    def start_service(model, **options):
        assert options["scan_size_hw"] == (660, 251)
        assert callable(signal.getsignal(signal.SIGHUP))
        signal.raise_signal(signal.SIGHUP)
        return service

    monkeypatch.setattr(serving, "start_service", start_service)
    serve.main(["--scan-size=660x251"])
    service.reload.assert_called_once()


def test_scan_size_applies_to_every_reload(monkeypatch, tmp_path):
    load = mock.Mock(return_value=FakeModel())
    monkeypatch.setattr(serving, "load", load)
    with thz_jax.start_service(port=0, log=tmp_path / "log", scan_size_hw=(660, 251)) as service:
        service.reload()
    assert [call.kwargs["scan_size_hw"] for call in load.call_args_list] == [(660, 251)] * 2


def test_missing_serve_extra_reports_the_install_command(monkeypatch):
    monkeypatch.setattr(serving, "find_spec", lambda name: name != "uvicorn")
    with pytest.raises(thz_jax.InputError, match=r'pip install "\.\[serve\]"'):
        serve.main(["--port=0"])
