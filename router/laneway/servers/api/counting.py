"""The routes that count or list a prompt's tokens, and generate nothing."""

from laneway.core.request import Call
from laneway.protocols.anthropic.requests import read_messages_call
from laneway.protocols.body import decode_body
from laneway.protocols.vllm import read_tokenize
from laneway.servers.api.callers import HttpCaller
from laneway.servers.api.responses import ResponseCaller
from laneway.serving.dispatcher import Dispatcher


class CountingCaller(HttpCaller):
    def accepted(self, call: Call) -> None:
        """Sends no pings, even if the request says `stream`."""
        self.exchange.body = b""


class MessageCountCaller(CountingCaller):
    async def answer(self, dispatcher: Dispatcher) -> None:
        self.ok({"input_tokens": (await dispatcher.tokenize(self, may_estimate=True)).count})

    def read(self) -> Call:
        fields = decode_body(self.exchange.body, self.exchange.headers)
        return self._note_omitted(read_messages_call(fields, self.exchange.headers, counting=True))


class ResponseCountCaller(CountingCaller, ResponseCaller):
    async def answer(self, dispatcher: Dispatcher) -> None:
        tokens = await dispatcher.tokenize(self, may_estimate=True)
        self.ok({"object": "response.input_tokens", "input_tokens": tokens.count})


class TokenizeCaller(CountingCaller):
    async def answer(self, dispatcher: Dispatcher) -> None:
        tokens = await dispatcher.tokenize(self, may_estimate=False)
        extras = tokens.extras.reply if tokens.extras else {}
        self.ok(extras | {"count": tokens.count, "tokens": tokens.ids})

    def read(self) -> Call:
        return read_tokenize(self.exchange.body, self.exchange.headers)
