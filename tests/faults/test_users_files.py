"""fw replaces nothing that a user has made, and needs little of a file system."""

import errno
import json
import os
import stat
from pathlib import Path

import pytest

import fw
from fw.cli import main
from fw.evaluation import Generation
from tests.support import toys  # noqa: F401 (registers its components)
from tests.support.helpers import assert_same_run, experiment, interrupt, load_plain, train


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EPERM, errno.ENOSYS])
def test_a_run_needs_neither_chmod_nor_a_folder_s_fsync(number, monkeypatch):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    expected, fsync = train(experiment(), "unbroken"), os.fsync
    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(
        os, "fsync", lambda d: (refuse if stat.S_ISDIR(os.fstat(d).st_mode) else fsync)(d)
    )
    interrupt(experiment(), 4)
    assert_same_run(train(experiment()), expected)
    assert load_plain(fw.export("runs/run", "out")).config.n_layer == 2


def test_a_flush_that_fails_is_still_an_error(monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="Input/output"):
        train(experiment())


@pytest.mark.parametrize("name", ["r.md", "r.csv", "r.tex", "r.html"])
def test_an_edited_report_is_kept(name, capsys):
    train(experiment(max_steps=1))
    assert main(["report", "runs", "--out", name]) == 0
    train(experiment(max_steps=2))
    assert main(["report", "runs", "--out", name]) == 0
    Path(name).write_text(edited := Path(name).read_text() + "my notes\n")
    assert main(["report", "runs", "--out", name]) == 2 and Path(name).read_text() == edited
    assert "has been edited" in capsys.readouterr().err
    Path(f".{name}.sha256").unlink()  # as for a report of the first release
    assert main(["report", "runs", "--out", name]) == 0
    assert Path(f"{name}.old-1").read_text() == edited


def test_a_file_that_appears_during_generation_is_kept_and_so_are_the_outputs(monkeypatch):
    def appearing(*arguments):
        Path("out.jsonl").write_text("mine")
        return decode(*arguments)

    run, decode = train(experiment(max_steps=1)), Generation.run
    monkeypatch.setattr(Generation, "run", appearing)
    with pytest.raises(fw.UserError, match=r"The result is out-1\.jsonl"):
        fw.generate(run, ["a"], output="out.jsonl")
    assert Path("out.jsonl").read_text() == "mine"
    assert json.loads(Path("out-1.jsonl").read_text())["prompt"] == "a"


def test_an_export_into_the_working_directory_shows_there(monkeypatch):
    run = train(experiment(max_steps=1)).path.resolve()
    Path("here").mkdir()
    monkeypatch.chdir("here")
    assert main(["export", str(run), "--out", "."]) == 0
    assert load_plain(".").config.n_layer == 2 and not list(Path().glob(".*"))
