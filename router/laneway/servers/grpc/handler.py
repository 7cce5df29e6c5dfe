"""Routes each gRPC call to its method, admits it on its metadata, and sends its status."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from laneway.core.errors import (
    GatewayError,
    GatewayFull,
    InternalError,
    InvalidRequest,
    MessageTooLarge,
    SlowReader,
    UnknownRoute,
    quote,
)
from laneway.core.request import MAX_REQUEST_BYTES
from laneway.policy.classify import SHORT_DEADLINE_S
from laneway.policy.signing_keys import KeysPending
from laneway.policy.tenants import NOBODY, Certificate, Credential, authorization_in
from laneway.servers.grpc.parsing import UNWEIGHED_BYTES
from laneway.servers.grpc.rpc import Rpc
from laneway.servers.grpc.statuses import DEADLINE_EXCEEDED, OK, SATURATED, trailers_for
from laneway.servers.grpc.stream import Fields, Stream
from laneway.serving.admission import AdmissionControl
from laneway.serving.caller import request_id
from laneway.serving.permits import Permit

# The methods whose calls are usually interactive, and all those that go to a backend.
URGENT = ("Generate", "Transcribe", "TranscribeUnary", "Speak")
GENERATING = (*URGENT, "GenerateUnary", "Embed", "Rerank")
MAX_METADATA_BYTES, FIELD_OVERHEAD_BYTES = 16 << 10, 32
# For each method of health and reflection, which ask for no key. Reflection may hold more input.
MAX_KEYLESS_CALLS, MAX_KEYLESS_STREAMS = 1000, 100

#: Takes a call's `authorization`, certificate and method's name, and raises if it may not come in.
LetIn = Callable[[str, Certificate | None, str], Permit]

# No tenant can have this name.
_KEYLESS = "(no key)"
_TIMEOUT = re.compile(r"\d{1,8}[HMSmun]", re.ASCII)
_UNITS_S = {"H": 3600.0, "M": 60.0, "S": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_TOO_MUCH_METADATA = trailers_for(
    MessageTooLarge(f"metadata may be at most {MAX_METADATA_BYTES >> 10} KiB"), ""
)

log = logging.getLogger(__name__)


class _Method(NamedTuple):
    name: str
    kind: type[Message]
    #: It takes the first message, and returns the reply unless it has written its replies itself.
    answer: Callable[[Any, Rpc], Awaitable[Message | None]]
    generates: bool
    streams_input: bool
    #: With none, a call needs a tenant's key.
    let_in: LetIn | None
    #: If the method asks for no key: its open calls from the oldest, and whether each has spoken.
    keyless: dict[Stream, bool] | None


class GrpcHandler:
    def __init__(self, admission: AdmissionControl) -> None:
        self._admission = admission
        self._methods: dict[str, _Method] = {}

    def add(
        self,
        service: ServiceDescriptor,
        servicer: object,
        let_in: LetIn | None = None,
        needs_key: bool = True,
        name: str = "",
    ) -> None:
        """Serves a service, under its own name unless another is given."""
        for each in service.methods:
            self._methods[f"/{name or service.full_name}/{each.name}"] = _Method(
                each.name,
                GetMessageClass(each.input_type),
                getattr(servicer, each.name),
                each.name in GENERATING,
                each.client_streaming,
                let_in,
                None if needs_key else {},
            )

    def answer(self, stream: Stream) -> None:
        metadata = stream.metadata
        is_grpc = metadata.get("content-type", "").startswith("application/grpc")
        if not is_grpc or metadata[":method"] != "POST":
            stream.end((), [(b":status", b"415")])
            stream.close()
            return
        method = self._methods.get(metadata[":path"])
        name = request_id(metadata.get("x-request-id", ""))
        size_bytes = sum(map(len, (*metadata, *metadata.values())))
        if size_bytes + FIELD_OVERHEAD_BYTES * len(metadata) > MAX_METADATA_BYTES:
            metadata.clear()
            self._refuse_soon(stream, _TOO_MUCH_METADATA)
        elif self._admission.shedder.is_overloaded and method and self._sheds(method, stream, name):
            self._refuse_soon(stream, SATURATED)
        else:
            stream.run(self._answer(stream, method, name))

    def _refuse_soon(self, stream: Stream, trailers: Fields) -> None:
        stream.ignore_input()
        self._admission.shedder.defer(partial(stream.interrupt, trailers))

    def _sheds(self, method: _Method, stream: Stream, name: str) -> bool:
        if not method.generates:
            return False
        try:
            credential, timeout_s = self._authenticate(stream), _timeout_s(stream)
        except GatewayError:
            return False  # It will be told why.
        declared, tier = self._admission.declared_in(stream.metadata), ""
        if not declared and (data := stream.peek()) and len(data) <= UNWEIGHED_BYTES:
            with contextlib.suppress(DecodeError):
                request: Any = method.kind.FromString(data)
                declared, tier = request.latency_class, getattr(request, "service_tier", "")
        is_hurried = timeout_s is not None and timeout_s <= SHORT_DEADLINE_S
        is_urgent = method.name in URGENT or (method.name == "GenerateUnary" and is_hurried)
        return self._admission.sheds(name, credential, declared, tier, is_urgent)

    def _authenticate(self, stream: Stream) -> Credential:
        authorization, identity = authorization_in(stream.metadata), stream.connection.peer.identity
        return self._admission.permits.tenants.authenticate(authorization, identity)

    async def _authenticate_after(self, pending: KeysPending, stream: Stream) -> Credential:
        with self._admission.permits.enter_unverified(pending, 0):
            while True:
                await pending.fetched.wait()
                try:
                    return self._authenticate(stream)
                except KeysPending as again:  # The last fetch had begun before this call came.
                    pending = again

    async def _answer(self, stream: Stream, method: _Method | None, name: str) -> None:
        credential, timer, is_read = NOBODY, None, False
        try:
            try:
                if not method:
                    raise UnknownRoute(f"there is no method {quote(stream.metadata[':path'])}")
                if (timeout_s := _timeout_s(stream)) is not None:
                    if (left_s := stream.arrived_at + timeout_s - monotonic()) <= 0:
                        stream.end(DEADLINE_EXCEEDED)
                        return
                    loop = asyncio.get_running_loop()
                    timer = loop.call_later(left_s, stream.interrupt, DEADLINE_EXCEEDED)
                if method.keyless is None and not method.let_in:
                    try:
                        credential = self._authenticate(stream)
                    except KeysPending as pending:
                        credential = await self._authenticate_after(pending, stream)
                with self._let_in(stream, method, credential) as permit:
                    most = MAX_REQUEST_BYTES if method.keyless is None else UNWEIGHED_BYTES
                    rpc = Rpc(stream, name, permit, method.kind, most, timeout_s)
                    if (request := await rpc.read()) is None:
                        raise InvalidRequest("the call has no request")
                    is_read = True
                    if method.keyless:
                        method.keyless[stream] = True
                    if not method.streams_input:
                        stream.ignore_input()
                    await _run(method, request, rpc)
                return
            except GatewayError as error:
                failure = error.with_traceback(None)
            except Exception:
                log.exception("a gRPC method crashed", extra={"request_id": name})
                failure = InternalError(name)
            request = None
            stream.ignore_input()
            if method and method.generates and not is_read:
                self._admission.refused(name, credential, failure)
            if not stream.has_ended:
                await self._admission.before_refusal(credential, failure)
                stream.end(trailers_for(failure, name))
        finally:
            if timer:
                timer.cancel()
            if method and method.keyless:
                method.keyless.pop(stream, None)
            stream.close()

    def _let_in(self, stream: Stream, method: _Method, credential: Credential) -> Permit:
        permits = self._admission.permits
        if (keyless := method.keyless) is not None:
            if len(keyless) >= (MAX_KEYLESS_STREAMS if method.streams_input else MAX_KEYLESS_CALLS):
                full = GatewayFull("too many calls of this method are open")
                if not (
                    silent := next((each for each, spoke in keyless.items() if not spoke), None)
                ):
                    raise full
                del keyless[silent]
                silent.interrupt(trailers_for(full, ""))
            keyless[stream] = False
            return permits.hold_for(_KEYLESS)
        if method.let_in:
            certificate = stream.connection.peer.identity
            permit = method.let_in(authorization_in(stream.metadata), certificate, method.name)
        else:
            permit = permits.enter(credential, 0, method.generates)
        stream.connection.mark_busy(permit.name)
        return permit


async def _run(method: _Method, request: Any, rpc: Rpc) -> None:
    """Runs a method. Its output counts against the tenant's memory until the caller has read it."""
    stream = rpc.stream
    try:
        if (response := await method.answer(request, rpc)) is not None:
            rpc.permit.hold("unread output", 2 * response.ByteSize(), must=True)
            stream.send(response.SerializeToString())
    except GatewayError as error:
        if stream.has_begun:
            stream.end(trailers_for(error, rpc.request_id))
            if not isinstance(error, SlowReader):
                await stream.drained()
        raise
    stream.end(OK)
    if stream.unread_bytes():
        await stream.drained()


def _timeout_s(stream: Stream) -> float | None:
    if (given := stream.metadata.get("grpc-timeout")) is None:
        return None
    if not _TIMEOUT.fullmatch(given):
        raise InvalidRequest("grpc-timeout must be up to eight digits and a unit, as in 200m")
    return int(given[:-1]) * _UNITS_S[given[-1]]
