"""The configurations in docs/service.md: nginx's runs in a real nginx on loopback."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.service.conftest import CLEAR_SCAN, FORM_HEADERS, TOKEN, create_client, encode_form, wait_until

DOCUMENTATION = (Path(__file__).parents[2] / "docs" / "service.md").read_text(encoding="utf-8")
# One process, which stays in the foreground and keeps all its files in its prefix directory.
NGINX_MAIN_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log error.log warn;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    include thz.conf;
}
"""
DEFAULT_PROXY_CONFIG = """
server {
    listen 443 ssl; ssl_certificate /etc/ssl/thz.crt; ssl_certificate_key /etc/ssl/thz.key;
    location / { proxy_pass http://127.0.0.1:8000; proxy_http_version 1.0; }
}
"""


def list_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", DOCUMENTATION, re.DOTALL)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def start_nginx(tmp_path):
    """A function that runs a site config in front of a service, with only its addresses and paths replaced."""
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not (nginx and shutil.which("openssl")):
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test("install nginx and openssl")
    with contextlib.ExitStack() as resources:

        def start_nginx(site_config, service_port):
            certificate_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=thz"
            certificate_command += " -keyout thz.key -out thz.crt"
            subprocess.run(certificate_command.split(), cwd=tmp_path, check=True, capture_output=True)
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port = listener.getsockname()[1]
            replacements = {"listen 443": f"listen 127.0.0.1:{port}", ":8000": f":{service_port}", "/etc/ssl/": ""}
            assert all(old_text in site_config for old_text in replacements)
            site_config = re.sub("|".join(replacements), lambda match: replacements[match[0]], site_config)
            (tmp_path / "thz.conf").write_text(site_config)
            (tmp_path / "nginx.conf").write_text(NGINX_MAIN_CONFIG)
            process = resources.enter_context(
                subprocess.Popen([nginx, "-p", tmp_path, "-e", "stderr", "-c", "nginx.conf"])
            )
            resources.callback(process.kill)
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, "nginx rejected the config"
            return resources.enter_context(create_client(f"https://127.0.0.1:{port}"))

        yield start_nginx


def test_documented_nginx_config_passes_every_attempt_on_and_writes_no_scan(start_service, start_nginx, tmp_path):
    (site_config,) = list_code_blocks("nginx")
    client = start_nginx(site_config, start_service(token=TOKEN, max_mb=4, clear_s=600).base_url.port)
    assert client.get("/health").status_code == 401
    client.headers["Authorization"] = f"Bearer {TOKEN}"
    assert client.get("/health", headers={"Host": "lane:8443", "Origin": "https://lane:8443"}).status_code == 200
    assert client.get("/health", headers={"Origin": "https://other.example"}).status_code == 403

    large_form = encode_form(front=bytes(2 * 2**20))
    for content in (large_form, iter([large_form])):  # with Content-Length, and chunked
        assert client.post("/screenings", content=content, headers=FORM_HEADERS).status_code == 200
    client.post_screening(front=CLEAR_SCAN, back=CLEAR_SCAN)
    assert client.get_screen()["status"] == "clear"
    assert client.post_screening(front=bytes(5 * 2**20)).status_code == 413
    screen = client.get_screen()
    assert (screen["status"], screen["screening"]["rejection"]["status"]) == ("rescan", 413)
    assert "temporary file" not in (tmp_path / "error.log").read_text()


@pytest.mark.parametrize("is_documented_config", [True, False])
def test_service_without_a_token_rejects_requests_through_nginx(start_service, start_nginx, is_documented_config):
    site_config = list_code_blocks("nginx")[0] if is_documented_config else DEFAULT_PROXY_CONFIG
    response = start_nginx(site_config, start_service().base_url.port).get("/screenings.csv")
    assert response.status_code == 403
    assert "require a token" in response.json()["detail"]


def test_documented_alert_rules_use_existing_metrics(start_service):
    scrape_config, rule_config = map(yaml.safe_load, list_code_blocks("yaml"))
    (job,) = scrape_config["scrape_configs"]
    expressions = [rule["expr"] for rule in rule_config["groups"][0]["rules"]]
    assert job["authorization"]
    assert f'up{{job="{job["job_name"]}"}} == 0' in expressions
    metrics_text = start_service().get("/metrics").text
    for metric_name in re.findall(r"thz_\w+", " ".join(expressions)):
        assert f"# TYPE {metric_name} " in metrics_text
