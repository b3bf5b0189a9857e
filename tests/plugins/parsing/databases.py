"""A small SQLite file, and tiny SQL parsers."""

import sqlite3
from contextlib import closing
from pathlib import Path

import torch

import fw
from fw.core.runs.stored_models import build_model
from tests.support.helpers import ROOT

FOLDER = ROOT / "experiments" / "sql"
QUESTIONS = {
    "name": "spider",
    "path": str(FOLDER / "questions.json"),
    "tables": str(FOLDER / "tables.json"),
}


def music():
    if not (file := Path("my music.db")).exists():
        with closing(sqlite3.connect(file)) as connection:
            connection.executescript(
                """
                CREATE TABLE Singer (Id INTEGER PRIMARY KEY AUTOINCREMENT, Singer_Name TEXT,
                    Mentor INT REFERENCES Singer);
                CREATE TABLE Song (Song_Name VARCHAR(9), Released DATE,
                    SingerId INT REFERENCES singer(id));
                INSERT INTO Singer VALUES (1, 'Ann O''Neil', NULL), (2, 'Annabel', 1);
                INSERT INTO Song VALUES ('Love', 1990, 1), ('Ode to Ann', 1995, 2), (x'ff', 0, 2);
                """
            )
    return file


def parser_config(**more):
    sizes = {"width": 16, "heads": 2, "relation_layers": 1, "decoder_layers": 1, "dropout": 0}
    return {"name": "sql_parser", **sizes, **more}


def sql_parser(**more):
    torch.manual_seed(0)
    return build_model(fw.Lazy("model", parser_config(**more))).eval()
