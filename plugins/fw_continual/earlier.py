"""Naming what an earlier stage left in its folder."""

from pathlib import Path

import attrs

from fw import Run, UserError
from fw.config import THIS_RUN, RunFolder


@attrs.frozen
class EarlierStage:
    stage: str
    run: RunFolder = THIS_RUN

    def file(self, name: str) -> Path:
        if not (file := Run(self.run).stage(self.stage).path / name).is_file():
            raise UserError(
                f'stage "{self.stage}" has no {name}. Name one that writes it, or redo that stage.'
            )
        return file
