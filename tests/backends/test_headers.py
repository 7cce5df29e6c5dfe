"""A backend's extra headers."""

import pytest

from laneway.adapter import BackendSettings, SetupError
from laneway.config.loading import load_config
from laneway.policy.warnings import absent_secrets
from tests.backends.calls import Kept, chat
from tests.support.claude import message, text


async def test_they_are_sent_and_replace_the_adapters_own(adapter, backend, monkeypatch):
    monkeypatch.setenv("TEAM", "team-secret\n")
    await adapter("vllm", headers={"X-Team": {"env": "TEAM"}, "x-n": 7}).generate(chat(), Kept())
    assert backend.seen[0].headers.items() >= {"x-team": "team-secret", "x-n": "7"}.items()
    backend.answer(message(text("Hi.")))
    await adapter("anthropic", headers={"Anthropic-Version": "2030"}).generate(chat(), Kept())
    assert backend.seen[1].headers["anthropic-version"] == "2030"


def write(tmp_path, headers):
    entry = f"{{name: a, adapter: vllm, url: 'http://127.0.0.1:1', headers: {headers}}}"
    (path := tmp_path / "laneway.yaml").write_text(f"backends:\n  - {entry}\n")
    return path


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        ('{x: "secret\\r\\nb: c"}', "one line"),
        ("{x: '${secret}'}", "not expanded"),
        ("{x: {env: sk-secret}}", "name of an environment variable"),
        ("{x: [secret]}", "expected text"),
        ("{'x secret'}", "NAME: VALUE"),
        ("{Host: secret}", "sets this header itself"),
        ("{x: secret, X: secret}", "set twice"),
        ("['x: secret']", "headers"),
    ],
)
def test_a_bad_header_is_refused_without_its_value(tmp_path, headers, words):
    with pytest.raises(SetupError, match=words) as refusal:
        load_config(write(tmp_path, headers))
    assert "secret" not in str(refusal.value)


def test_a_variable_that_is_not_set_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("TEAM", raising=False)
    config = load_config(write(tmp_path, "{x: {env: TEAM}}"))
    assert ["TEAM is not set" in note for note in absent_secrets(config)] == [True]
    with pytest.raises(SetupError, match="TEAM is not set"):
        config.backends[0].extra_headers()


def test_printed_settings_do_not_show_them():
    assert "secret" not in repr(BackendSettings(name="a", adapter="a", headers={"x": "secret"}))
