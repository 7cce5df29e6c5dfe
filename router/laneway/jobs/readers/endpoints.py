"""The endpoints that a batch job serves, and the codec of each."""

from laneway.core.errors import InvalidRequest, Unsupported
from laneway.core.request import Call
from laneway.jobs.job import GENERATE, RESPONSES
from laneway.protocols.body import decode_body
from laneway.protocols.codecs import CODECS
from laneway.protocols.responses.replies import ResponseWriter
from laneway.protocols.responses.requests import ResponseRequest
from laneway.protocols.writer import WholeWriter

_AS_BATCH = {"x-laneway-class": "batch"}


def _read_response(body: bytes, headers: dict[str, str], _: str) -> tuple[Call, WholeWriter]:
    """Reads a line for the Responses API. It neither uses a stored response nor becomes one."""
    request = ResponseRequest(decode_body(body, headers))
    if request.previous_id or request.references:
        field = "previous_response_id" if request.previous_id else "input"
        cause = "a batch cannot refer to a stored response or item; put the conversation in input"
        raise Unsupported(f"{field}: {cause}", field=field)
    call = request.read(headers, [], {}).call
    return call, ResponseWriter(request.echo(), request.toolbox, False)


_CODECS = CODECS | {RESPONSES: _read_response}


def read_line_call(endpoint: str, body: bytes, request_id: str = "") -> tuple[Call, WholeWriter]:
    return _CODECS[endpoint](body, _AS_BATCH, request_id)


def endpoint_named(url: str, field: str) -> str:
    path = "/v1/" + url.strip().lower().partition("?")[0].strip("/").rpartition("v1/")[2]
    path = GENERATE if path == "/v1/generate" else path
    if path not in _CODECS:
        raise InvalidRequest(f"{field} must be one of {', '.join(_CODECS)}", field=field)
    return path
