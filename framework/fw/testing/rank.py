"""One rank of the `ranks` check. Its argument is a JSON file that describes the job."""

import importlib
import json
import logging
import sys
import traceback
from pathlib import Path

import fw
from fw.config.process import end_with_launcher, own_rank
from fw.testing.conditions import comparable


def main(file: Path) -> None:
    end_with_launcher()
    job = json.loads(file.read_text(encoding="utf-8"))
    sys.path[:] = job["path"]
    logging.getLogger("fw").setLevel(logging.WARNING)
    try:
        for module, source in job["modules"].items():
            try:
                importlib.import_module(module)
            except ModuleNotFoundError:  # it was loaded by its file name
                fw.load_plugin(source)
        with comparable():
            fw.Experiment(job["config"], job["name"], job["folder"]).train(file.parent)
    except Exception:
        file.with_suffix(f".{own_rank()}.error").write_text(traceback.format_exc(), "utf-8")
        sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
