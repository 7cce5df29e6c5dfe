"""The routes of `/v1/models`, in OpenAI's shape or in Anthropic's."""

from laneway.core.errors import InvalidRequest, quote
from laneway.protocols.writer import Json
from laneway.servers.api.pages import read_query
from laneway.servers.api.responder import Responder
from laneway.serving.dispatcher import Dispatcher

MAX_PAGE = 1000


async def describe(dispatcher: Dispatcher, responder: Responder, wanted: str) -> None:
    """Describes the `wanted` model, or lists them all."""
    contexts = dispatcher.list_models(tenant := responder.permit.tenant)
    if wanted and wanted not in contexts:
        dispatcher.fleet.check_model(wanted, tenant.models if tenant else None, contexts.keys)
    if wanted:
        model = _anthropic_model if responder.is_anthropic else _openai_model
        responder.ok(model(wanted, contexts[wanted]))
    elif responder.is_anthropic:
        responder.ok(_anthropic_page(contexts, *read_query(responder.exchange, MAX_PAGE, MAX_PAGE)))
    else:
        responder.ok(
            {"object": "list", "data": [_openai_model(*each) for each in contexts.items()]}
        )


def _anthropic_page(contexts: dict[str, int | None], query: dict[str, str], limit: int) -> Json:
    names = list(contexts)
    for cursor in ("after_id", "before_id"):
        if name := query.get(cursor):
            if name not in names:
                raise InvalidRequest(f"{cursor}: there is no model {quote(name)}", field=cursor)
            place = names.index(name)
            names = names[place + 1 :] if cursor == "after_id" else names[:place]
    shown = names[-limit:] if "before_id" in query else names[:limit]
    return {
        "data": [_anthropic_model(name, contexts[name]) for name in shown],
        "has_more": len(names) > limit,
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
    }


def _openai_model(name: str, context_tokens: int | None) -> Json:
    context = {"max_model_len": context_tokens} if context_tokens else {}
    return {"id": name, "object": "model", "created": 0, "owned_by": "laneway"} | context


def _anthropic_model(name: str, context_tokens: int | None) -> Json:
    named = {"type": "model", "id": name, "display_name": name, "lifecycle": "active"}
    return named | {"created_at": "1970-01-01T00:00:00Z", "max_input_tokens": context_tokens}
