"""A provider that serves Claude by the Messages API, and any other model by OpenAI's."""

import re
from typing import Any

import msgspec

from laneway.adapter import (
    BackendError,
    Capabilities,
    Finish,
    GatewayError,
    InvalidRequest,
    Receiver,
    Request,
)
from laneway_backends.claude.models import is_claude, model_named
from laneway_backends.claude.reply import MessageReader
from laneway_backends.claude.request import write_body
from laneway_backends.wire.hosted import HostedAdapter

# Signed thinking is bound to a model, an account and all that came before it in its conversation.
_BAD_THINKING = re.compile(r"signature|redacted_thinking|thinking\W+blocks?\b", re.IGNORECASE)


class MessagesAdapter(HostedAdapter):
    # The next version has no `temperature`, and Bedrock lacks it for models before Claude 4.7.
    fixed_headers = {"anthropic-version": "2023-06-01"}

    def speaks_messages(self, model: str) -> bool:
        return is_claude(model)

    def messages_path(self, model: str) -> str:
        return f"{self.base_path}/messages"

    def messages_body(self, request: Request, keeps_thinking: bool = True) -> dict[str, Any]:
        return write_body(request, keeps_thinking)

    def capabilities(self, model: str) -> Capabilities:
        if self.speaks_messages(model):
            return model_named(model).capabilities
        return super().capabilities(model)

    def body(self, request: Request) -> dict[str, Any]:
        if self.speaks_messages(request.model):
            return self.messages_body(request)
        return super().body(request)

    def route_of(self, request: Request) -> str:
        if self.speaks_messages(request.model):
            return self.messages_path(request.model)
        return super().route_of(request)

    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        """If Claude refuses the thinking of earlier turns, it is asked again without it."""
        if not self.speaks_messages(request.model):
            return await super().generate(request, receiver)
        reader = MessageReader(receiver, self.limit_headers, self.status_overrides)
        try:
            return await self._send(request, body := self.body(request), reader)
        except InvalidRequest as refusal:
            if reader.has_begun or not _BAD_THINKING.search(refusal.detail[:2000]):
                raise
            if (plain := self.messages_body(request, keeps_thinking=False)) == body:
                raise
        reader = MessageReader(receiver, self.limit_headers, self.status_overrides)
        return await self._send(request, plain, reader)

    async def _send(self, request: Request, body: dict[str, Any], reader: MessageReader) -> Finish:
        try:
            try:
                json = msgspec.json.encode(body)
                await self.endpoint.post(
                    self.route_of(request), json, reader, self.headers(request)
                )
            except BackendError:
                if not reader.whole:  # Otherwise only its last event was lost.
                    raise
            return reader.finish()
        except GatewayError as error:
            self.hide_secrets(error)
            raise
