"""What is hidden in a stored config and in a copy of code, and what a hidden value then does."""

import pytest

import fw
from fw.config.secrets import redact, restore, scrub_code, stands_for

KEY = "sk-proj-" + "a1B2c3D4" * 5
TOKENS = [
    KEY,
    "hf_" + "Ab1" * 12,
    "ghp_" + "x9Y" * 12,
    "AKIA" + "AB12" * 4,
    "AIza" + "Sy3-" + "q7W" * 11,
    "xoxb-1234567890-" + "aB3" * 8,
    "eyJ" + "hbGciOiJIUzI1.eyJzdWIiOiIxMjM0.SflKxwRJSMeKKF2QT4",
]


@pytest.mark.parametrize("token", TOKENS, ids=lambda token: token[:4])
def test_a_token_of_a_well_known_shape_is_hidden_under_any_name(token):
    assert redact({"a": [{"b": f"use {token} here"}]}) == {"a": [{"b": "use <hidden> here"}]}
    assert scrub_code(f"client = Client({token!r})") == "client = Client('<hidden>')"


def test_everything_below_a_secrets_key_is_hidden():
    config = {"credentials": {"user": "me", "more": [{"pin": 123456}], "verify": True}, "n": 5000}
    hidden = {"user": "<hidden>", "more": [{"pin": "<hidden>"}], "verify": True}
    assert redact(config) == {"credentials": hidden, "n": 5000}
    assert stands_for(redact(config), config) and stands_for(config, redact(config))


def test_ordinary_names_and_texts_stay():
    config = {
        "data": {"secrets": {"name": "table", "path": "task-1234567890123456789012.csv"}},
        "pretrained": "sk-learn/hf_internal_testing_tiny_random_model",
        "author": "Bearer of news",
        "eos_token": "<|end|>",
    }
    assert redact(config) == config


def test_code_loses_what_is_assigned_to_a_secrets_name():
    code = (
        'PASSWORD: str = "hunter2"\nh = {"api-key": "abc", "sep_token": "[SEP]"}\nf(password="x")'
    )
    assert scrub_code(code) == (
        'PASSWORD: str = "<hidden>"\nh = {"api-key": "<hidden>", "sep_token": "[SEP]"}\n'
        'f(password="<hidden>")'
    )


def test_a_variables_default_and_a_connection_strings_password_are_hidden():
    code = 'os.environ.get("JUDGE_API_KEY", "{}"), os.getenv("JUDGE", "small")'
    assert scrub_code(code.format("abc")) == code.format("<hidden>")
    assert redact({"conn": "Server=x;Password=abc;Port=1"}) == {
        "conn": "Server=x;Password=<hidden>;Port=1"
    }


def test_a_component_is_built_with_a_hidden_secret_only_from_the_environment(monkeypatch):
    @fw.register("metric", "test_judged")
    class Judged:
        def __init__(self, api_keys: dict[str, str], stop: str):
            self.given = api_keys, stop

        def __call__(self, predictions, references): ...

    stored = redact({"name": "test_judged", "api_keys": {"lab": "abc"}, "stop": "<hidden>"})
    with pytest.raises(fw.UserError, match="FW_SECRET_API_KEYS_LAB"):
        fw.build("metric", restore(stored))
    monkeypatch.setenv("FW_SECRET_API_KEYS_LAB", "abc")
    assert fw.build("metric", restore(stored)).given == ({"lab": "abc"}, "<hidden>")
