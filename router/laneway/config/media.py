"""The top-level `media`: the private hosts from which backends may fetch a request's media."""

from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from laneway.core.hosts import address_of
from laneway.core.section import Section, as_list, split_url

_Network = IPv4Network | IPv6Network


def _host_or_network(value: Any) -> str | _Network:
    text = str(value).strip().lower()
    try:
        return ip_network(text.strip("[]"), strict=False)
    except ValueError:
        url = split_url(text)
    if url.path.strip("/") or "*" in text:
        raise ValueError("expected a host such as images.internal, or a network such as 10.0.0.0/8")
    host = url.hostname or ""
    return ip_network(address) if (address := address_of(host)) else host.rstrip(".")


class Media(Section):
    allowed_hosts: Annotated[
        frozenset[
            Annotated[str | _Network, PlainValidator(_host_or_network, json_schema_input_type=str)]
        ],
        BeforeValidator(as_list),
    ] = frozenset()
    #: Whether a request may name a file on an engine's machine, by a `file:` URL or a path.
    allow_files: bool = False

    def allows(self, host: str) -> bool:
        if address := address_of(host):
            return any(address in each for each in self.allowed_hosts if not isinstance(each, str))
        return host.rstrip(".") in self.allowed_hosts
