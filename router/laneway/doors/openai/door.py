"""The routes of the OpenAI API."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import unquote

from laneway.core.errors import GatewayError, UnknownModel, quote
from laneway.doors.http.exchange import Exchange
from laneway.doors.openai import batches, files
from laneway.doors.openai.callers import CompletionCaller, EmbeddingCaller
from laneway.doors.openai.responder import Responder
from laneway.jobs.service import Jobs
from laneway.protocols.openai.statuses import error_body
from laneway.serving.dispatcher import Dispatcher

UPLOAD_ROUTES = {("POST", "/v1/files")}

_CALLERS = {
    "/v1/chat/completions": CompletionCaller,
    "/v1/completions": CompletionCaller,
    "/v1/embeddings": EmbeddingCaller,
}
_JOB_ROUTES: dict[str, dict[str, Callable[..., Awaitable[None]]]] = {
    "/v1/files": {"GET": files.list_files, "POST": files.create},
    "/v1/files/([^/]+)": {"GET": files.retrieve, "DELETE": files.delete},
    "/v1/files/([^/]+)/content": {"GET": files.content},
    "/v1/batches": {"GET": batches.list_batches, "POST": batches.create},
    "/v1/batches/([^/]+)": {"GET": batches.retrieve},
    "/v1/batches/([^/]+)/cancel": {"POST": batches.cancel},
}


class OpenAIDoor:
    def __init__(self, dispatcher: Dispatcher, jobs: Jobs) -> None:
        self._dispatcher = dispatcher
        self._routes: dict[str, dict[str, Callable[..., Awaitable[None]]]] = {
            "/v1/models(?:/(.+))?": {"GET": self._models}
        }
        for pattern, methods in _JOB_ROUTES.items():
            self._routes[pattern] = {m: partial(_as_tenant, jobs, h) for m, h in methods.items()}

    async def handle(self, exchange: Exchange) -> None:
        path = exchange.path.rstrip("/")
        responder = _CALLERS.get(path, Responder)(exchange)
        try:
            if not isinstance(responder, CompletionCaller):
                await self._route(responder, path)
            elif exchange.method == "POST":
                responder.finish(await self._dispatcher.serve(responder))
            else:
                _refuse_route(responder, "POST")
        except GatewayError as error:
            responder.fail(error)

    async def _route(self, responder: Responder, path: str) -> None:
        for pattern, methods in self._routes.items():
            if match := re.fullmatch(pattern, path):
                if handler := methods.get(responder.exchange.method):
                    return await handler(responder, *map(unquote, match.groups("")))
                return _refuse_route(responder, ", ".join(methods))
        return _refuse_route(responder, "")

    async def _models(self, responder: Responder, wanted: str) -> None:
        listed = self._dispatcher.list_models(responder.authorization)
        models = {
            name: {"id": name, "object": "model", "created": 0, "owned_by": "laneway"}
            | ({"max_model_len": context_tokens} if context_tokens else {})
            for name, context_tokens in listed.items()
        }
        if wanted and wanted not in models:
            raise UnknownModel(f"unknown model {quote(wanted)}; the models are {', '.join(models)}")
        responder.ok(models[wanted] if wanted else {"object": "list", "data": [*models.values()]})


async def _as_tenant(
    jobs: Jobs, handler: Callable[..., Awaitable[None]], responder: Responder, *names: str
) -> None:
    await handler(jobs.of(responder.authorization), responder, *names)


def _refuse_route(responder: Responder, allowed: str) -> None:
    routes = [*(f"POST {path}" for path in _CALLERS), "GET /v1/models", "/v1/files", "/v1/batches"]
    asked = quote(f"{responder.exchange.method} {responder.exchange.path}")
    cause = f"no route {asked}; try {', '.join(routes)}"
    body = error_body(cause, "invalid_request_error", "unknown_url")
    responder.respond(405 if allowed else 404, {"allow": allowed} if allowed else {}, body)
