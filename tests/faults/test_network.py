import http.server
import os
import subprocess
import threading
from pathlib import Path

import pytest

import fw
from fw.base.downloads import PublicFile
from fw.base.paths import file_sha256
from tests.support.helpers import FW, experiment, pretrained_config, write_config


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
