"""What the blocking and the async client share: the channel, the key, and an upload's messages."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import IO, Any

import grpc

from laneway.client.errors import LanewayError, typed_errors
from laneway.v1.inference_pb2 import ExplainRequest, GenerateRequest
from laneway.v1.inference_pb2_grpc import InferenceServiceStub
from laneway.v1.jobs_pb2 import CreateJobRequest, JobSpec
from laneway.v1.jobs_pb2_grpc import JobServiceStub

_OPTIONS = (
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.max_reconnect_backoff_ms", 2000),  # The default backoff reaches two minutes.
    ("grpc.lb_policy_name", "round_robin"),  # A name with several addresses is several replicas.
    # Without keepalives, a stream from a replica that has vanished would wait forever.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.ping_timeout_ms", 20_000),
)
_PIECE_BYTES = 256 << 10
_CLASS = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Stubs:
    _API: Any

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._metadata = key_metadata(api_key)
        self._channel = open_channel(self._API, address, credentials, bool(self._metadata))
        self._inference: Any = InferenceServiceStub(self._channel)
        self._jobs: Any = JobServiceStub(self._channel)

    @contextmanager
    def _stream(
        self, method: Any, request: object, timeout_s: float | None, request_id: str = ""
    ) -> Iterator[Any]:
        call = method(request, timeout=timeout_s, metadata=self._metadata_for(request, request_id))
        try:
            with typed_errors():
                yield call
        finally:
            call.cancel()

    def _metadata_for(self, request: object, request_id: str) -> tuple[tuple[str, str], ...]:
        """Builds the metadata. The class lets an overloaded gateway shed a call unparsed."""
        if not (request_id.isascii() and request_id.isprintable()):
            raise LanewayError(
                grpc.StatusCode.INVALID_ARGUMENT, "request_id must be printable ASCII"
            )
        name = getattr(request, "latency_class", "")
        own = {"x-request-id": request_id, "x-laneway-class": _CLASS.fullmatch(name) and name}
        return (*self._metadata, *((key, value) for key, value in own.items() if value))


def open_channel(
    api: Any, address: str | None, credentials: grpc.ChannelCredentials | None, has_key: bool
) -> Any:
    """Opens a channel. A key may leave this machine without TLS only for an http:// address."""
    address = (address or os.environ.get("LANEWAY_ADDRESS") or "127.0.0.1:50051").strip()
    scheme, target = _split_scheme(address)
    credentials = credentials or _tls_from_environment(scheme)
    is_local = _is_local(target)
    # grpcio would send even a loopback call, and its key, to the proxy in the environment.
    options = (*_OPTIONS, ("grpc.enable_http_proxy", int(not is_local)))
    if credentials:
        return api.secure_channel(target, credentials, options)
    if has_key and not (is_local or scheme):
        cause = (
            f"the API key would be sent to {target} in clear; write https://{target} for TLS, "
            f"or http://{target} if the network is trusted"
        )
        raise LanewayError(grpc.StatusCode.INVALID_ARGUMENT, cause)
    return api.insecure_channel(target, options)


def _split_scheme(address: str) -> tuple[str, str]:
    """Takes off `http://` or `https://`. grpcio reads its own schemes, such as `dns:///`."""
    scheme, _, rest = address.partition("://")
    if scheme.lower() in ("http", "https"):
        return scheme.lower(), rest.rstrip("/")
    return "", address.rstrip("/")


def _is_local(target: str) -> bool:
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    addresses = re.sub(r"^(dns|ipv4|ipv6):(///)?(?!\d+$)", "", target).split(",")
    hosts = {re.sub(r":\d+$", "", each).strip("[]").lower() for each in addresses}
    try:
        parsed = [ip_address(host) for host in hosts - {"localhost"}]
    except ValueError:
        return False
    return all(each.is_loopback or each.is_unspecified for each in parsed)


def explain_request(
    request: GenerateRequest, unary: bool, timeout_s: float | None
) -> ExplainRequest:
    asked = ExplainRequest(request=request, unary=unary)
    if timeout_s is not None:
        asked.timeout.FromNanoseconds(round(timeout_s * 1e9))
    return asked


def _tls_from_environment(scheme: str) -> grpc.ChannelCredentials | None:
    paths = [os.environ.get(f"LANEWAY_TLS_{part}") for part in ("CA", "KEY", "CERT")]
    if not (any(paths) or scheme == "https"):
        return None
    if bool(paths[1]) != bool(paths[2]):
        cause = "set both LANEWAY_TLS_CERT and LANEWAY_TLS_KEY, or neither"
        raise LanewayError(grpc.StatusCode.UNAUTHENTICATED, cause)
    return grpc.ssl_channel_credentials(*(Path(p).read_bytes() if p else None for p in paths))


def key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (os.environ.get("LANEWAY_API_KEY", "") if api_key is None else api_key).strip()
    if not (key.isascii() and key.isprintable()):
        raise LanewayError(grpc.StatusCode.UNAUTHENTICATED, "an API key must be printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


def upload_messages(file: IO[bytes], spec: JobSpec | None) -> Iterator[CreateJobRequest]:
    first = CreateJobRequest(spec=spec)
    first.spec.file_name = (
        first.spec.file_name or Path(file.name).name.encode(errors="replace").decode()
    )
    first.spec.file_bytes = os.fstat(file.fileno()).st_size
    yield first
    while data := file.read(_PIECE_BYTES):
        yield CreateJobRequest(data=data)
