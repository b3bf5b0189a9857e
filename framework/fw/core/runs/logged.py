"""What a stage logs besides its scores: text, tables, pictures, and its use of the machine."""

import io
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import attrs
import numpy as np
import torch

from fw.config import UserError
from fw.core.runs import storage
from fw.core.runs.plain_values import is_data_frame, is_instance, is_list_of_rows, plain_rows

FOLDER = "logged"
_CHANNELS = (3, 4)


@attrs.frozen
class Media:
    step: int
    name: str
    kind: Literal["text", "table", "picture"]
    value: Any
    """The text, the table's rows, or the name of the picture's file."""

    @property
    def columns(self) -> list[str]:
        """Of a table."""
        return list(dict.fromkeys(column for row in self.value for column in row))


_MEDIA_KEYS = list(attrs.fields_dict(Media))


def is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return value.size == 1 if isinstance(value, np.ndarray) else hasattr(value, "__float__")


def is_media(value: object) -> bool:
    """Whether it is clearly a text, a table or a picture, and not some other container."""
    is_picture = (
        isinstance(value, os.PathLike)
        or is_instance(value, "matplotlib.figure", "Figure")
        or is_instance(value, "PIL.Image", "Image")
    )
    is_table = is_data_frame(value) or is_list_of_rows(value) or _is_list_of_texts(value)
    return is_picture or is_table or isinstance(value, str)


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)


def split_media(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The numbers, and the rest."""
    numbers = {name: value for name, value in values.items() if is_number(value)}
    return numbers, {name: value for name, value in values.items() if name not in numbers}


class Logged:
    """The folder `logged/` of a stage."""

    def __init__(self, stage: Path) -> None:
        self.path = stage / FOLDER
        self._media, self._usage = self.path / "media.jsonl", self.path / "usage.jsonl"

    def media(self) -> list[Media]:
        return [Media(**entry) for _, entry in storage.read_records(self._media, _MEDIA_KEYS)]

    def usage(self) -> list[dict[str, Any]]:
        """As a run's records are, each has its `stage` and its `step`."""
        entries = storage.read_records(self._usage, ["step"])
        return [{"stage": self.path.parent.name, **entry} for _, entry in entries]

    def add_media(self, step: int, name: str, value: Any) -> Media:
        self.path.mkdir(parents=True, exist_ok=True)
        if isinstance(value, str):
            media = Media(step, name, "text", value)
        elif is_data_frame(value) or is_list_of_rows(value):
            media = Media(step, name, "table", plain_rows(value, name))
        elif _is_list_of_texts(value):
            media = Media(step, name, "table", [{"text": each} for each in value])
        else:
            stem = f"{quote(name, safe='')}-step-{step:08d}"
            files = (self.path / f"{stem}-{number}.png" for number in itertools.count(1))
            media = Media(step, name, "picture", next(f for f in files if not f.exists()).name)
            storage.write_bytes(self.path / media.value, _as_png(name, value))
        storage.append_to_journal(self._media, attrs.asdict(media))
        return media

    def add_usage(self, step: int, values: Mapping[str, float]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        storage.append_to_journal(self._usage, {"step": step, **values})

    def keep(self, step: int, media: int) -> None:
        """Forgets what an earlier attempt logged after its checkpoint, which counts the `media`."""
        if entries := storage.read_records(self._media, _MEDIA_KEYS):
            for _, entry in entries[media:]:
                if entry["kind"] == "picture":
                    (self.path / Path(entry["value"]).name).unlink(missing_ok=True)
            storage.write_text(self._media, "".join(line for line, _ in entries[:media]))
        if entries := storage.read_records(self._usage, ["step"]):
            kept = (line for line, entry in entries if entry["step"] <= step)
            storage.write_text(self._usage, "".join(kept))


def _as_png(name: str, value: Any) -> bytes:
    from PIL import Image

    output = io.BytesIO()
    if is_instance(value, "matplotlib.figure", "Figure"):
        value.savefig(output, format="png")
    elif isinstance(value, Image.Image):
        value.save(output, format="png")
    elif isinstance(value, os.PathLike):
        try:
            with Image.open(os.fspath(value)) as image:
                image.save(output, format="png")
        except OSError as error:
            raise UserError(f'cannot log "{name}" as a picture: {error}.') from error
    elif isinstance(value, torch.Tensor | np.ndarray):
        Image.fromarray(_pixels(name, torch.as_tensor(value))).save(output, format="png")
    else:
        raise UserError(
            f'cannot log "{name}", which is a {type(value).__name__}. Give a number, a string, a '
            "table (a list of dicts or a DataFrame) or a picture (a matplotlib figure, a PIL "
            "image, an array or a file's Path)."
        )
    return output.getvalue()


def _pixels(name: str, array: torch.Tensor) -> np.ndarray:
    array = array.detach().cpu()
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and len(array) in _CHANNELS:
        array = array.permute(1, 2, 0)
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise UserError(
            f'cannot log "{name}", which has the shape {list(array.shape)}. Give one number, such '
            "as its mean, or a picture: [height, width], perhaps with 3 or 4 colours."
        )
    if array.dtype != torch.uint8:
        if not ((array >= 0) & (array <= 1)).all():
            raise UserError(
                f'cannot log "{name}" as a picture. Scale its values to between 0 and 1.'
            )
        array = (array.float() * 255).round().to(torch.uint8)
    return array.contiguous().numpy()
