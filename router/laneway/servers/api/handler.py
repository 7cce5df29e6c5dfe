"""Finds the route of each request at the HTTP server."""

import re
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from urllib.parse import unquote

from laneway.config.servers import Cors
from laneway.core.errors import GatewayError, Unavailable, UnknownRoute, Unsupported, quote
from laneway.core.request import MAX_REQUEST_BYTES
from laneway.jobs.service import Jobs
from laneway.policy.signing_keys import KeysPending
from laneway.policy.tenants import authorization_in
from laneway.protocols.body import count_values, glance_at
from laneway.protocols.codecs import CODECS
from laneway.protocols.form import is_form
from laneway.servers.api import batches, counting, files, models, responses
from laneway.servers.api.aliases import PREFIXES, follow_alias
from laneway.servers.api.callers import CodecCaller, HttpCaller, MessageCaller, SpeechCaller
from laneway.servers.api.cors import allow_origin, answer_preflight
from laneway.servers.api.responder import Responder
from laneway.servers.http.exchange import Exchange
from laneway.servers.http.origins import refuse_other_sites
from laneway.serving.admission import AdmissionControl
from laneway.serving.dispatcher import Dispatcher
from laneway.serving.permits import SMALL_BODY_BYTES
from laneway.state.responses import ResponseStore

_Handler = Callable[..., Awaitable[None]]
_NewCaller = Callable[[Exchange], HttpCaller]

_JOB_ROUTES: dict[str, dict[str, _Handler]] = {
    "/v1/files": {"GET": files.list_files, "POST": files.create},
    "/v1/files/([^/]+)": {"GET": files.retrieve, "DELETE": files.delete},
    "/v1/files/([^/]+)/content": {"GET": files.content},
    "/v1/batches": {"GET": batches.list_batches, "POST": batches.create},
    "/v1/batches/([^/]+)": {"GET": batches.retrieve},
    "/v1/batches/([^/]+)/cancel": {"POST": batches.cancel},
}
_TRANSCRIBING = ("/v1/audio/transcriptions", "/v1/audio/translations")
# They ask for no key. The names after the first are LiteLLM's and vllm-router's.
_HEALTH = "(?:/health)?/(health|readiness|liveness|liveliness)"
# Routes that official SDKs call beside those that are served, each with what to do instead.
_UNSERVED_POSTS = {
    "/v1/responses/compact": "compaction is not served; ask the model for a summary instead",
    "/v1/responses/[^/]+/cancel": "only a background response can be cancelled, and none is "
    "served; to stop a response, close its connection",
    "/v1/messages/batches": "message batches are not served; use /v1/batches",
    "/v[12]/embed": "Cohere's embed is not served; use /v1/embeddings",
    "/v[12]/chat": "Cohere's chat is not served; use /v1/chat/completions",
}


class ApiHandler:
    upload_routes: Collection[tuple[str, str]] = {("POST", f"{at}/files") for at in PREFIXES}
    max_body_bytes = MAX_REQUEST_BYTES

    def __init__(
        self,
        admission: AdmissionControl,
        dispatcher: Dispatcher,
        jobs: Jobs,
        store: ResponseStore,
        why_unready: Callable[[], Awaitable[str]],
    ) -> None:
        self.cors = Cors()
        self._generating: dict[str, _NewCaller] = {
            **{path: partial(CodecCaller, codec) for path, codec in CODECS.items()},
            "/v2/rerank": partial(CodecCaller, CODECS["/v1/rerank"]),
            "/v1/responses": partial(responses.ResponseCaller, store),
            "/v1/messages": MessageCaller,
            "/v1/audio/speech": SpeechCaller,
        }
        #: By path, those that are posted to and go to the dispatcher.
        self.callers: dict[str, _NewCaller] = {
            **self._generating,
            "/v1/responses/input_tokens": partial(counting.ResponseCountCaller, store),
            "/v1/messages/count_tokens": counting.MessageCountCaller,
            "/tokenize": counting.TokenizeCaller,
        }
        #: By pattern and method, all the others.
        self.routes: dict[str, dict[str, _Handler]] = {
            "/v1/models(?:/(.+))?": dict.fromkeys(
                ("GET", "HEAD"), partial(models.describe, dispatcher)
            ),
            "/v1/responses/([^/]+)": {
                "GET": partial(responses.retrieve, store),
                "DELETE": partial(responses.delete, store),
            },
            "/v1/responses/([^/]+)/input_items": {"GET": partial(responses.input_items, store)},
        }
        self.routes[_HEALTH] = dict.fromkeys(("GET", "HEAD"), partial(_tell_health, why_unready))
        for pattern, methods in _JOB_ROUTES.items():
            self.routes[pattern] = {m: partial(_with_account, jobs, h) for m, h in methods.items()}
        self._admission, self._dispatcher = admission, dispatcher

    def screen(self, exchange: Exchange, body_bytes: int) -> None:
        permits, headers = self._admission.permits, exchange.headers
        if not exchange.path.startswith("/v1/"):
            follow_alias(exchange)
            has_body = body_bytes or "transfer-encoding" in headers
            if re.fullmatch(_HEALTH, exchange.path.rstrip("/")) and not has_body:
                return
        try:
            try:
                authorization = authorization_in(headers)
                credential = permits.tenants.authenticate(authorization, exchange.peer.identity)
            except KeysPending as pending:
                most_bytes = self.max_body_bytes if "transfer-encoding" in headers else body_bytes
                exchange.permit = permits.enter_unverified(pending, most_bytes)
                exchange.awaits = pending.fetched
                return
            exchange.credential = credential
            if credential.is_ambient:  # Any web page could have sent it.
                refuse_other_sites(exchange, self.cors.origins)
            exchange.permit = permits.enter(credential, body_bytes, self._generates(exchange))
        except GatewayError as error:
            exchange.refuse(error)

    def shed(self, exchange: Exchange) -> Callable[[], None] | None:
        admission = self._admission
        if not admission.shedder.is_overloaded or exchange.refusal or not self._generates(exchange):
            return None
        responder, declared = Responder(exchange), admission.declared_in(exchange.headers)
        said = (declared, "", False) if declared else glance_at(exchange.body)
        if not admission.sheds(responder.request_id, exchange.credential, *said):
            return None
        exchange.close()
        allow_origin(exchange, self.cors)
        return responder.shed

    async def handle(self, exchange: Exchange) -> None:
        while exchange.awaits and exchange.permit and not exchange.refusal:
            await exchange.awaits.wait()
            exchange.permit.close()
            exchange.permit = exchange.awaits = None
            self.screen(exchange, len(exchange.body))
        if self.cors.origins and allow_origin(exchange, self.cors) and exchange.method == "OPTIONS":
            return answer_preflight(exchange)
        path, is_read = exchange.path.rstrip("/"), False
        responder = self.callers.get(path, Responder)(exchange)
        try:
            if exchange.refusal:
                raise exchange.refusal
            if len(exchange.body) > SMALL_BODY_BYTES:
                has_file = path in _TRANSCRIBING and is_form(exchange.headers)
                await responder.permit.before_parsing(
                    exchange.body, None if has_file else count_values
                )
            is_read = True
            if not isinstance(responder, HttpCaller):
                await self._route(responder, path)
            elif exchange.method == "POST":
                await responder.answer(self._dispatcher)
            else:
                self._refuse_route(responder, "POST")
            return None
        except GatewayError as error:
            failure, exchange.refusal = error.with_traceback(None), None
        if not is_read and self._generates(exchange):
            self._admission.refused(responder.request_id, exchange.credential, failure)
        if not exchange.begun:
            exchange.close()
            exchange.on_refused()
            await self._admission.before_refusal(exchange.credential, failure)
        return responder.fail(failure, exchange.refusal_status)

    def _generates(self, exchange: Exchange) -> bool:
        return exchange.method == "POST" and exchange.path.rstrip("/") in self._generating

    async def _route(self, responder: Responder, path: str) -> None:
        for pattern, cause in _UNSERVED_POSTS.items():
            if responder.exchange.method == "POST" and re.fullmatch(pattern, path):
                raise Unsupported(cause)
        for pattern, methods in self.routes.items():
            if match := re.fullmatch(pattern, path):
                if handler := methods.get(responder.exchange.method):
                    return await handler(responder, *map(unquote, match.groups("")))
                return self._refuse_route(responder, ", ".join(methods))
        return self._refuse_route(responder, "")

    def _refuse_route(self, responder: Responder, allowed: str) -> None:
        posts = (f"POST {path}" for path in self.callers)
        routes = ", ".join([*posts, "GET /v1/models", "/v1/files", "/v1/batches"])
        asked = quote(f"{responder.exchange.method} {responder.exchange.path}")
        if allowed:
            responder.exchange.reply_headers["allow"] = allowed
            responder.exchange.refusal_status = 405
        error = UnknownRoute(f"no route {asked}; try {routes}")
        self._admission.refused(responder.request_id, responder.exchange.credential, error)
        raise error


async def _with_account(jobs: Jobs, handler: _Handler, responder: Responder, *names: str) -> None:
    await handler(jobs.of(responder.permit), responder, *names)


async def _tell_health(
    why_unready: Callable[[], Awaitable[str]], responder: Responder, kind: str
) -> None:
    """The cause is left to the admin port, since it names backends."""
    if not kind.startswith("live") and await why_unready():
        responder.fail(Unavailable("the gateway is not ready"))
    else:
        responder.ok({"status": "ok"})
