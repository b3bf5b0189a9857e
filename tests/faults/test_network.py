import hashlib
import http.server
import json
import os
import subprocess
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import fw
from fw.base.downloads import PublicFile
from fw.base.paths import file_sha256
from fw.models.backbone import hub_files
from tests.support.helpers import FW, experiment, load_plain, pretrained_config, write_config


@pytest.fixture
def server():
    """Serves val.csv whole, or half of it, or hangs up at once."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = Path("val.csv").read_bytes()
            if self.server.mode != "down":
                self.send_response(200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content if self.server.mode == "whole" else content[:40])

        def do_HEAD(self): ...

        def log_message(self, *_): ...

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.mode, httpd.url = "whole", f"http://127.0.0.1:{httpd.server_port}"
        httpd.file = {"url": httpd.url, "sha256": file_sha256(Path("val.csv")), "file": "toy/x.csv"}
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def test_a_download_that_breaks_off_leaves_nothing_and_a_damaged_one_is_made_again(server):
    server.mode, public = "half", PublicFile(**server.file)
    with pytest.raises(fw.UserError, match="cannot download"):
        public.fetch()
    assert not [path for path in Path(".cache").rglob("*") if path.is_file()]
    server.mode = "whole"
    public.fetch().write_text("damaged")
    assert public.fetch().read_bytes() == Path("val.csv").read_bytes()


@pytest.fixture
def hub(monkeypatch):
    """Serves a bf16 chat model as toy/tiny, with the status `failing` for the files `down`."""
    pretrained_config("base")
    network = load_plain("base", dtype=torch.bfloat16)
    network.generation_config.eos_token_id = [256, 10]
    network.save_pretrained("base")
    Path("base/chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    base = Path("base").resolve()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            file = base / self.path.split("?")[0].rpartition("/")[2]
            self.server.asked.append(file.name)
            status, body, headers = 404, b"", {"X-Error-Code": "EntryNotFound"}
            if file.match(self.server.down):
                status, headers = self.server.failing, {}
            elif file.is_file():
                status, body = 200, file.read_bytes()
                headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
            elif "/api/" in self.path and file.name != "additional_chat_templates":
                listed = [
                    {"type": "file", "path": p.name, "size": 1, "oid": "b" * 40}
                    for p in base.iterdir()
                ]
                found = listed if "/tree/" in self.path else {"id": "toy/tiny", "sha": "a" * 40}
                status, body, headers = 200, json.dumps(found).encode(), {}
            self.send_response(status)
            for name, value in {"X-Repo-Commit": "a" * 40, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_): ...

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.down, httpd.failing, httpd.asked = "nothing", 503, []
        url, constants = f"http://127.0.0.1:{httpd.server_port}", huggingface_hub.constants
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", huggingface_hub.HfApi(url))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's attempts
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()
    hub_files.only_cached.cache_clear()


def load_as_in_a_new_process():
    hub_files.only_cached.cache_clear()
    model = fw.load_model("toy/tiny")
    assert model.loaded_backbone.stored.dtype == torch.bfloat16
    assert model.stop_tokens() == {256, 10} and model.text.tokenizer.chat_template


@pytest.mark.parametrize(
    "file",
    ["adapter_config.json", "chat_template.jinja", "generation_config.json", "model.safetensors"],
)
def test_a_file_that_the_hub_fails_to_serve_is_not_taken_for_absent(hub, file):
    hub.down = file
    with pytest.raises(fw.UserError, match="cannot load"):
        load_as_in_a_new_process()
    hub.down = "*"
    with pytest.raises(fw.UserError, match="cannot load"):
        load_as_in_a_new_process()
    hub.down = "nothing"
    load_as_in_a_new_process()


@pytest.mark.parametrize("status", [429, 503])
def test_a_cached_model_loads_at_once_from_a_busy_hub(hub, status):
    load_as_in_a_new_process()
    hub.down, hub.failing, hub.asked = "*", status, []
    load_as_in_a_new_process()
    assert hub.asked == ["config.json"]


def test_a_download_shows_its_progress_and_loading_does_not(hub, monkeypatch, capsys):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # the hub's client then draws without a terminal
    transformers.logging.enable_progress_bar()
    capsys.readouterr()
    load_as_in_a_new_process()
    shown = capsys.readouterr().err
    assert "model.safetensors" in shown and "Loading weights" not in shown


@pytest.mark.slow
def test_a_warm_cache_needs_no_network(server):
    cached, commit = Path("hub/models--toy--tiny"), "a" * 40
    model = pretrained_config(cached / "snapshots" / commit, adapter="lora")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    config = experiment(top={"model": model | {"pretrained": "toy/tiny"}})
    config["data"]["val"]["path"] = server.file
    PublicFile(**server.file).fetch()
    server.mode = "down"
    hub = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(Path("hub").resolve())}
    environment = os.environ | hub | {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for words in (
        ["train", "--config", write_config(config), "--logdir", "runs"],
        ["eval", "runs/exp"],
    ):
        subprocess.run([*FW, *words], env=environment, check=True, timeout=200)
    assert commit in (fw.Run("runs/exp").checkpoint().path / "model.json").read_text()
