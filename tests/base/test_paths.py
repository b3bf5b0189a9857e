import functools
import http.server
import os
import threading
from pathlib import Path

import pytest

import fw
from fw.base.downloads import PublicFile
from fw.base.paths import SearchPath, file_sha256


@pytest.fixture
def server(tmp_path):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


def test_search_order(tmp_path, monkeypatch):
    folders = [tmp_path / "beside", tmp_path, tmp_path / "shared"]
    monkeypatch.setenv("FW_DATA", str(folders[2]))
    for folder in reversed(folders):
        folder.mkdir(exist_ok=True)
        (folder / "x").write_text("the same")
        assert SearchPath((folders[0],)).find("x") == folder / "x"


@pytest.mark.parametrize("name", ["base/a.bin", "base/*.bin", "base"])
def test_a_name_with_two_meanings_is_refused_unless_a_run_has_chosen(tmp_path, name):
    beside = tmp_path / "beside"
    for folder in (tmp_path, beside):
        (folder / "base").mkdir(parents=True)
        (folder / "base/a.bin").write_text("12")
    search = SearchPath((beside,))
    assert search.find_folder_or_name(name) == str(beside / name)
    (tmp_path / "base/a.bin").write_text("21")
    os.utime(tmp_path / "base/a.bin", (0, 0))
    for find in (search.find_folder_or_name, functools.partial(search.find, glob=True)):
        with pytest.raises(fw.UserError, match=r"they differ\. Give the full path"):
            find(name)
    assert SearchPath.recorded([str(beside)], None).find(name, glob=True) == beside / name


def test_a_public_file_is_downloaded_once(server):
    url, requests = server
    path = {"url": f"{url}/val.csv", "sha256": file_sha256(Path("val.csv")), "file": "toy/val.csv"}
    for _ in range(2):
        assert (
            len(
                fw.build(
                    "dataset", {"name": "table", "path": path, "target": "{answer}"}
                ).source.first
            )
            == 7
        )
    assert requests == ["/val.csv"]


def test_a_local_copy_is_checked_and_preferred(server, monkeypatch):
    url, requests = server
    monkeypatch.setenv("FW_DATA", str(Path.cwd()))
    digest = file_sha256(Path("val.csv"))
    assert PublicFile(f"{url}/val.csv", digest, "val.csv").fetch() == Path.cwd() / "val.csv"
    with pytest.raises(fw.UserError, match=r"train.csv has sha256"):
        PublicFile(f"{url}/val.csv", digest, "train.csv").fetch()
    assert not requests


@pytest.mark.parametrize(("name", "cause"), [("val.csv", "SHA256"), ("absent.csv", "404")])
def test_a_failed_download_leaves_nothing(server, name, cause):
    with pytest.raises(fw.UserError, match=cause):
        PublicFile(f"{server[0]}/{name}", "0" * 64, "toy/x.csv").fetch()
    assert not [path for path in Path(".cache").rglob("*") if path.is_file()]
