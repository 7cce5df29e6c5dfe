"""Where the Python client and the commands send a key. No test here opens a connection."""

from types import SimpleNamespace

import pytest

from laneway.client import Client, LanewayError
from laneway.client.calls import open_channel
from tests.support.admin import Commands

CHANNELS = SimpleNamespace(
    secure_channel=lambda target, _, options: ("tls", target, dict(options)),
    insecure_channel=lambda target, options: ("plain", target, dict(options)),
)


@pytest.mark.parametrize(
    ("address", "has_key", "expected"),
    [
        ("http://gateway.test:1", True, ("plain", "gateway.test:1")),
        ("HTTPS://gateway.test:1/", True, ("tls", "gateway.test:1")),
        ("http://dns:///gateway.test:1", True, ("plain", "dns:///gateway.test:1")),
        ("gateway.test:1", False, ("plain", "gateway.test:1")),
    ],
)
def test_the_address_chooses_tls(address, has_key, expected):
    assert open_channel(CHANNELS, address, None, has_key)[:2] == expected


@pytest.mark.parametrize(
    "address",
    ["localhost:1", "[::1]:1", "0.0.0.0:1", "dns:///localhost:1", "ipv4:127.0.0.1:1", "unix:/a"],
)
def test_a_key_stays_on_this_machine_without_a_scheme_or_a_proxy(address):
    kind, target, options = open_channel(CHANNELS, address, None, True)
    assert (kind, target, options["grpc.enable_http_proxy"]) == ("plain", address, 0)


@pytest.mark.parametrize(
    "address",
    ["gateway.test:1", "dns:1", "localhost.test:1", "192.0.2.1:1", "ipv4:127.0.0.1:1,192.0.2.1:1"],
)
def test_a_key_is_not_sent_in_clear_unasked(address):
    with pytest.raises(LanewayError, match=f"write https://{address} for TLS, or http://"):
        open_channel(CHANNELS, address, None, True)


@pytest.mark.parametrize("words", ["keys list", "usage", "chat hi", "explain hi", "jobs"])
async def test_the_client_and_each_command_say_so(words, monkeypatch):
    monkeypatch.delattr("grpc.insecure_channel")
    with pytest.raises(LanewayError, match="in clear"):
        Client("gateway.test:1", api_key="key")
    assert "in clear" in await Commands("gateway.test:1")(*words.split(), status=1)
