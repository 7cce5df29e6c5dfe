import json
from pathlib import Path

import pytest

from laneway.config.loading import load_config
from laneway.core.errors import SetupError
from laneway.policy.overview import describe_routing

BASE = """\
backends:
  - name: a
    adapter: vllm
    url: http://gpu:8000
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "laneway.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (BASE + "    hardwre: gpu\n", 5, "did you mean 'hardware'?"),
        (BASE + "    lanch: {model: x}\n", 5, "did you mean 'launch'?"),
        (BASE + "    models: llama, qwen\n", 5, "in brackets"),
        (BASE.replace("http://gpu:8000", "${URL}"), 4, "not expanded"),
        (BASE.replace("8000", "${PORT}"), 4, "not expanded"),
        (BASE + "    limits: {tokens_per_minute: 250,000}\n", 5, "without commas"),
        ("router_settings: {}\nmodel_list: []\n", 2, "this is a LiteLLM file"),
        (BASE + "clases: {}\n", 5, "did you mean 'classes'?"),
        (BASE + "classes:\n  batch:\n    prefers: [gpu]\n", 7, "did you mean 'prefer'?"),
        (BASE + "classes:\n  interactive: {ttft: 500}\n", 6, "give a unit"),
        (BASE.replace("vllm", "vlm"), 3, "did you mean 'vllm'?"),
        (BASE + "    url: http://other\n", 5, "already set on line 4"),
        (BASE + "  - {name: A, adapter: vllm, url: x}\n", 5, "used twice"),
        (BASE + "    launch: {model: x}\n", 2, "either `url` or `launch`"),
        (BASE + "    price: {per_hour: -1}\n", 5, "greater than or equal to 0"),
        (BASE + "    models:\n      m: {prise: {}}\n", 6, "did you mean 'price'?"),
        (BASE + "    models:\n      m: {price: {per_hour: 1}}\n", 6, "unknown key"),
        (BASE + "    models:\n      m: {limits: {dollars_per_day: 1}}\n", 6, "needs a `price`"),
        (BASE + "    hardware: 'a b'\n", 5, "is not a name"),
        (BASE + "rules:\n  - {when: {}, class: bach}\n", 6, "did you mean 'batch'?"),
        (BASE + "rules:\n  - {when: {tenant: x}, class: batch}\n", 6, "no tenant 'x'"),
        (BASE + "    models: [m1]\nrules: [{when: {model: M1}, require: eu}]", 6, "mean 'm1'?"),
        (BASE + "listen: {http: 9464}\n", 5, "a port of its own"),
        (BASE + "classes: {batch: {tpot: 1s}}\n", 5, "needs `ttft`"),
        (BASE + "listen: {http: 'nine'}\n", 5, "HOST:PORT"),
        (BASE + "listen:\n  admin: 0.0.0.0:9464\n", 6, "allow_anonymous"),
        (BASE + "\tmodels: [m]\n", 5, "use spaces"),
        (BASE + "    labels: [eu\n", 6, "from line 5"),
        (BASE.replace("http://", "ftp://"), 4, "expected an address"),
        ("backends:\n  - {name: g, adapter: groq}\n", 2, "must list the models"),
        ("backends:\n  - {adapter: vllm, url: x}\n", 2, "name: this key is required"),
        ("backends: []\n", 1, "at least one entry"),
        ("- a\n", 1, "expected keys and values"),
    ],
)
def test_a_fault_is_reported_by_file_line_and_cause(load, text, line, cause):
    with pytest.raises(SetupError, match=rf"laneway\.yaml:{line}: ") as caught:
        load(text)
    assert cause in str(caught.value)


@pytest.mark.parametrize("content", [b"", b"\xff\x00\xfe\x80", b"[" * 5000, b"state: 2026-13-45"])
def test_a_file_that_cannot_be_parsed_is_named(load, content):
    with pytest.raises(SetupError, match=r"laneway\.yaml"):
        load(content)


@pytest.mark.parametrize(
    "text", [BASE + "    api_key_env: gsk_Secret9\n", BASE.replace("//", "//:Secret9@")]
)
def test_a_pasted_key_is_refused_without_being_repeated(load, text):
    with pytest.raises(SetupError) as caught:
        load(text)
    assert "Secret9" not in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        BASE.encode("utf-8-sig"),
        BASE.encode("utf-16"),
        BASE.replace(": ", ":\N{NO-BREAK SPACE}").encode("utf-32"),
        BASE.replace(": ", ":\N{NO-BREAK SPACE}"),
        BASE.replace("\n", "\r\n"),
        BASE.replace("vllm", "vLLM") + "    hardware: GPU\nrules:\n",
        BASE.replace("8000", "8000/"),
        BASE.replace("8000", "8000/v1/"),
        BASE.replace("http://", ""),
        BASE + "classes: {Interactive: {ttft: 0.5 s}}",
        json.dumps(
            {"backends": [{"name": "a", "adapter": "vllm", "url": "gpu:8000"}]}, indent="\t"
        ),
    ],
)
def test_a_file_as_people_write_it_equals_the_clean_one(load, content):
    assert load(content) == load(BASE)


def test_a_class_overrides_its_defaults_key_by_key(load):
    classes = load(BASE + "classes: {interactive: {ttft: 2s}, voice: {priority: 200}}").classes
    assert (classes["interactive"].ttft_s, classes["interactive"].tpot_s) == (2, 0.05)
    assert list(classes) == ["interactive", "standard", "batch", "voice", "agent"]


@pytest.mark.parametrize(
    "permission", ["allow_anonymous: true", "tenants: [{name: t, api_key_env: KEY}]"]
)
def test_binding_beyond_loopback_is_allowed_with_tenants_or_when_meant(load, permission):
    config = load(f"{BASE}listen: {{http: '0.0.0.0:80'}}\n{permission}")
    assert str(config.listen.http) == "0.0.0.0:80"


@pytest.mark.parametrize(
    ("keys", "tag"),
    [
        ("url: 10.0.0.5:80", "owned"),
        ("url: llm.prod.svc", "owned"),
        ("url: 'https://api.example.com'", "hosted"),
        ("url: proxy, price: {input_per_mtok: 1}", "hosted"),
        ("url: 'https://llm.example.com', labels: [owned]", "owned"),
    ],
)
def test_a_compatible_server_is_hosted_unless_it_is_clearly_ours(load, keys, tag):
    config = load(f"backends: [{{name: a, adapter: openai, models: [m], {keys}}}]")
    assert config.backends[0].tags & {"owned", "hosted"} == {tag}


def test_a_file_as_people_type_it_means_the_same(load):
    clean = BASE + "classes: {interactive: {ttft: 500ms, max_wait: 2m, pick: fastest}}"
    typed = (
        "\N{BYTE ORDER MARK}Backends:\r\n- {Name: a, ADAPTER: vLLM, URL: 'http://gpu:8000/v1/'}\r\n"
        "Classes: {Interactive: {TTFT: 0.5 S, max-wait: 2 min, pick: Fastest}}"
    )
    assert load(typed) == load(clean)


def test_a_key_repeated_in_another_case_is_found_by_line(load):
    with pytest.raises(SetupError, match=r":5: .*'url' is set twice"):
        load(BASE + "    URL: http://other:8000")


def test_the_overview_shows_what_depends_on_a_backends_list_and_what_rules_require(load):
    hosted = BASE + "  - {name: g, adapter: groq, models: [m]}\n"
    lines = set(describe_routing(load(hosted)))
    assert "m: batch -> g (lpu, leaves the network)" in lines
    assert "m, if a lists that very name: batch -> a (gpu)" in lines
    ruled = describe_routing(load(hosted + "rules: [{require: owned}]"))
    assert not any("leaves" in line for line in ruled)


def test_the_shipped_example_keeps_batch_work_at_home():
    lines = list(describe_routing(load_config(Path("deploy/laneway.yaml"))))
    leaving = [line.split(" -> ")[0] for line in lines if "leaves the network" in line]
    assert leaving == ["gpt-oss: interactive", "gpt-oss: standard", "gpt-oss: agent"]


@pytest.mark.parametrize(
    "text",
    [
        BASE + "coordination: redis://me:hunter2/x@store:1",
        BASE + "    dcgm: http://me:hunter2/x@gpu:1",
        BASE.replace("gpu:8000", "me:hunter2/x@gpu:1"),
        BASE.replace("gpu:8000", "hunter2..gpu"),
    ],
)
def test_a_malformed_url_is_refused_and_never_repeated(load, text):
    with pytest.raises(SetupError, match="expected a URL with a host") as refusal:
        load(text)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("name", ["NO", "on", "0123", "3.10", "12:30", "1_000"])
def test_a_name_stays_as_it_was_typed(load, name):
    config = load(
        f"{BASE}    models: [{name}]\n    enabled: no\n"
        f"rules: [{{when: {{user: {name}, metadata: {{k: {name}}}}}, class: batch}}]"
    )
    (backend,), when = config.backends, config.rules[0].when
    assert ([*backend.models], when.user, when.metadata) == ([name], {name}, {"k": {name}})
    assert backend.enabled is False
