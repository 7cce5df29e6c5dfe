"""The sections that configure the servers: `listen`, `tls` and `cors`."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from laneway.core.hosts import is_loopback
from laneway.core.section import File, Section, as_list, split_url


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


def _address(value: Any) -> Address:
    host, colon, port = str(value).strip().lower().rpartition(":")
    if not (port.isdecimal() and int(port) < 65536) or (colon and not host) or "/" in host:
        raise ValueError(f"{value!r} is not an address; write HOST:PORT, as in 127.0.0.1:8080")
    # `localhost` has two addresses, and binding just one would hide a port conflict on the other.
    return Address("127.0.0.1" if host in ("", "localhost") else host.strip("[]"), int(port))


_Listening = Annotated[Address, PlainValidator(_address, json_schema_input_type=str | int)]


class Listen(Section):
    grpc: _Listening = Address("127.0.0.1", 50051)
    http: _Listening = Address("127.0.0.1", 8080)
    admin: _Listening = Address("127.0.0.1", 9464)

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        fixed = [address for _, address in self if address.port]
        if len(set(fixed)) < len(fixed):
            raise ValueError("each server needs a port of its own")
        return self


class ServerTls(Section):
    cert: File
    key: File
    #: If this is set, callers must send a certificate that this authority has signed.
    client_ca: File | None = None
    doors: Annotated[frozenset[Literal["grpc", "http", "admin"]], BeforeValidator(as_list)] = Field(
        frozenset(("grpc", "http")), min_length=1
    )


def _origin(text: str) -> str:
    """Writes an origin as browsers send it."""
    if text.strip() == "*":
        return "*"
    url = split_url(text.lower())
    if "://" not in text or url.path.strip("/") or url.query or re.search("[*@]", url.netloc):
        raise ValueError("expected `*`, or an origin such as https://chat.example.com")
    usual_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(usual_port).encode('idna').decode()}"


class Cors(Section):
    """The web pages whose scripts may call the HTTP server."""

    origins: Annotated[
        frozenset[Annotated[str, AfterValidator(_origin)]], BeforeValidator(as_list)
    ] = frozenset()
