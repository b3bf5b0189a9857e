"""A model's local folders may change or go, so a checkpoint keeps their configs and tokenizers."""

import io
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fw.base.paths import scratch_folder
from fw.config import HubName, Lazy, UserError
from fw.config.construct import Reference, walk
from fw.config.secrets import map_texts

FILE = "base.zip"

# By name, since the folder may also hold data, or a trainer's state.
_KEPT = (
    *("config.json", "generation_config.json", "tokenizer*", "*vocab*", "merges.txt", "dict.txt"),
    *("added_tokens.json", "special_tokens_map.json", "tekken.json", "emoji.json", "*.codes"),
    *("*.model", "*.spm", "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py"),
)
_WEIGHTS = ("*.safetensors", "*model*.bin")


def pack(lazy: Lazy[Any]) -> tuple[list[str], bytes]:
    """The local folders that a model's config names, and an archive that numbers them."""
    folders = {name: folder for name, folder in _folders(lazy).items() if _files(folder, _KEPT)}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for number, folder in enumerate(folders.values()):
            for file in _files(folder, _KEPT):
                # Without a date, so that the same files give the same checksum.
                entry = zipfile.ZipInfo(f"{number}/{file.relative_to(folder).as_posix()}")
                archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return list(folders), content.getvalue() if folders else b""


def unpack(
    lazy: Lazy[Any], names: Sequence[str], content: bytes, needs_weights: bool
) -> tuple[Lazy[Any], dict[str, str]]:
    """The config, with the copy in place of a folder that is gone, and the copy of each folder."""
    if not names:
        return lazy, {}
    root = Path(tempfile.mkdtemp(dir=scratch_folder().name))  # a tokenizer may read it later
    zipfile.ZipFile(io.BytesIO(content)).extractall(root)
    copy_of = {name: str(root / str(number)) for number, name in enumerate(names)}
    present = {name: folder for name, folder in _folders(lazy).items() if name in copy_of}

    def replace(key: str, name: str) -> str:
        if name not in copy_of or key not in ("pretrained", "tokenizer"):
            return name
        if key == "tokenizer":
            return copy_of[name]
        has_weights = name in present and _files(present[name], _WEIGHTS)
        return name if has_weights or needs_weights else copy_of[name]

    copies = {str(folder): copy_of[name] for name, folder in present.items()}
    config = map_texts(replace, lazy.config)
    return Lazy("model", config, lazy.place, lazy.search), copies | {c: c for c in copy_of.values()}


def _folders(lazy: Lazy[Any]) -> dict[str, Path]:
    """Those that are there, by what the config calls them."""
    found = {}
    for part in walk(lazy):
        if isinstance(part, Reference) and part.annotation is HubName:
            with suppress(UserError):
                found[part.value] = Path(part.resolve())
    return {name: folder for name, folder in found.items() if folder.is_dir()}


def _files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({file for each in patterns for file in folder.glob(each) if file.is_file()})
