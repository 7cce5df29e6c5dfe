"""A URL sends no key in clear, and passes for no private server, unless the operator says so."""

import pytest
from pydantic import ValidationError

from laneway.config.plugins import find_adapter

ENGINES = ["vllm", "sglang", "llamacpp"]


def settings(name, url, **keys):
    return find_adapter(name).Settings(name="a", adapter=name, url=url, models=["m"], **keys)


@pytest.mark.parametrize("name", [*ENGINES, "openai", "groq", "cerebras", "sambanova"])
@pytest.mark.parametrize("key", [{"api_key_env": "KEY"}, {"api_key_file": "key"}])
def test_a_key_needs_a_scheme_off_loopback(name, key):
    for url in ("api.provider.test/v1", "gpu-a:8000", "10.0.0.5"):
        with pytest.raises(ValidationError, match="begin it with https://"):
            settings(name, url, labels=["hosted"], **key)
    for url in ("http://gpu-a:8000", "localhost:8000", "127.0.0.1:8000", "[::1]:8000"):
        assert settings(name, url, **key).url.startswith("http://")


def test_so_do_a_providers_usual_key_and_a_certificate():
    with pytest.raises(ValidationError, match="begin it with https://"):
        settings("groq", "api.groq.com/openai/v1")
    with pytest.raises(ValidationError, match="`tls` has no effect"):
        settings("vllm", "gpu-a:8000", tls={"ca": "ca.pem"})


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("url", ["gpu-a:8000", "10.0.0.5", "llm.prod.svc.cluster.local"])
def test_an_engine_at_a_private_host_is_owned(name, url):
    assert "owned" in settings(name, url).tags


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("url", ["https://llm.example.com", "http://93.184.216.34:8000"])
def test_an_engine_at_a_public_host_needs_a_label(name, url):
    with pytest.raises(ValidationError, match=r"labels: \[owned\]"):
        settings(name, url)
    for label in ("owned", "hosted"):
        assert label in settings(name, url, labels=[label]).tags


def test_a_price_on_one_model_makes_a_private_proxy_hosted():
    priced = {"m": {"price": {"input_per_mtok": 1}}}
    proxy = find_adapter("openai").Settings(name="a", adapter="openai", url="proxy", models=priced)
    assert "hosted" in proxy.tags
