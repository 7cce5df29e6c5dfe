"""What `laneway check` says of roles."""

import asyncio

import pytest

from laneway.policy.overview import describe_routing
from laneway.policy.pairs import mismatches
from laneway.policy.warnings import find_warnings
from tests.support.engine import vllm_pages
from tests.support.fleets import configure
from tests.support.process import run, write_config


def test_each_decode_engine_is_listed_with_its_prefill_engines():
    roles = {"gpu-a": "Prefill", "gpu-b": "both", "gpu-c": "decode", "tpu": "decode"}
    config = configure(" ".join(roles), {name: {"role": role} for name, role in roles.items()})
    assert [line for line in describe_routing(config) if "prefills" in line] == [
        "gpu-b can take prefills from gpu-a",
        "gpu-c can take prefills from gpu-a, gpu-b",
    ]
    (warning,) = find_warnings(config)
    assert warning.startswith("tpu has no engine to pair with, so it serves only whole requests")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"adapter": "llamacpp", "role": "decode"}, "cannot transfer a KV cache"),
        ({"adapter": "sglang", "role": "both"}, "has one role"),
        ({"role": "decode", "labels": "hosted"}, "engines that you own"),
        ({"role": "producer"}, "'prefill', 'decode' or 'both'"),
        ({"transfer_group": "a"}, "only a backend with a `role`"),
    ],
)
def test_a_role_that_cannot_work_is_refused(keys, cause):
    with pytest.raises(ValueError, match=cause):
        configure("gpu", {"gpu": keys})


async def test_a_probe_finds_engines_that_could_not_pair(fake, tmp_path):
    p, d = await fake(), await fake()
    p.pages, d.pages = vllm_pages("0.32.0"), vllm_pages("0.33.0")
    del d.pages["/metrics"]
    entries = (
        {"name": role, "adapter": "vllm", "url": engine.url, "role": role}
        for role, engine in (("prefill", p), ("decode", d))
    )
    result = await asyncio.to_thread(run, "check", "--probe", write_config(tmp_path, *entries)[0])
    assert result.returncode == 1
    assert "decode (vLLM 0.33.0" in result.stderr
    assert "cannot take prefills from prefill (vLLM 0.32.0" in result.stderr
    assert result.stdout.count("no NixlConnector") == 1


@pytest.mark.parametrize(("other", "count"), [("v1", 0), ("", 0), ("v2", 1)])
def test_only_cache_formats_that_are_both_known_can_differ(other, count):
    config = configure("gpu-a gpu-b", {"gpu-a": {"role": "prefill"}, "gpu-b": {"role": "decode"}})
    assert len(list(mismatches(config, {"gpu-a": "v1", "gpu-b": other}))) == count
