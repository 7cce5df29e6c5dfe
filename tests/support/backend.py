"""A scripted OpenAI-style server, written on raw sockets so that a test controls every byte."""

import asyncio
import json
from collections import deque
from dataclasses import dataclass, field
from email import message_from_bytes

DONE = b"data: [DONE]\n\n"
CANARY = [{"role": "user", "content": "ping"}]
DROP = object()  # As a step: reset the connection.
HANG = object()  # As a step: wait until the gateway closes the connection.


def event(**fields):
    return b"data: " + json.dumps(fields, ensure_ascii=False).encode() + b"\n\n"


def delta(finish=None, index=0, **fields):
    return event(choices=[{"index": index, "delta": fields, "finish_reason": finish}])


def usage(prompt=7, completion=3):
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": completion})


def tool_piece(index, arguments, name=None):
    opening = {"id": f"call_{name}", "type": "function"} if name else {}
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return delta(tool_calls=[{"index": index, "function": function} | opening])


def ending(reason="stop", **counts):
    return [delta(reason), usage(**counts), DONE]


def words(*texts):
    return [
        delta(role="assistant", content=""),
        *(delta(content=text) for text in texts),
        *ending(completion=len(texts)),
    ]


@dataclass
class Answer:
    """Each step is bytes to send, seconds to sleep, an event to wait for, DROP or HANG."""

    steps: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "text/event-stream"})


def whole(**fields):
    return Answer([json.dumps(fields).encode()], headers={"content-type": "application/json"})


def failure(status, message="no", headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return Answer([body], status, {"content-type": "application/json"} | (headers or {}))


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict


def _fields(headers, body):
    """Reads JSON, or a form, whose `file` becomes its name and its bytes."""
    if not headers.get("content-type", "").startswith("multipart/"):
        return json.loads(body)
    fields = {}
    form = message_from_bytes(f"content-type: {headers['content-type']}\r\n\r\n".encode() + body)
    for part in form.get_payload():
        name, value = (
            part.get_param("name", header="content-disposition"),
            part.get_payload(decode=True),
        )
        if name.endswith("[]"):
            fields.setdefault(name, []).append(value.decode())
        else:
            fields[name] = (part.get_filename(), value) if name == "file" else value.decode()
    return fields


def _is_canary(body):
    is_silence = "file" in body and body["file"][1][44:] == bytes(6400)
    return (
        is_silence
        or body.get("messages") == CANARY
        or body.get("input") == "ping"
        or ["ping"] in body.values()
    )


class FakeBackend:
    def __init__(self, models=("m",)):
        self.models = list(models)
        self.healthy = True
        self.context_tokens = 4_000_000
        self.default = words("one", " two", " three")
        self.canary = words("pong")
        self.canaries = 0
        self.pages = {}
        #: The path of each LoRA adapter by its name. None while loading at run time is off.
        self.loras = {}
        self.seen = []
        self.open_replies = 0
        self.connections = 0
        self._script = deque()
        self._writers = set()

    def answer(self, *answers):
        self._script.extend(answers)

    async def start(self, port=0, ssl=None, host="127.0.0.1"):
        self._server = await asyncio.start_server(self._serve, host, port, ssl=ssl, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        return self

    def close_connections(self):
        for writer in list(self._writers):
            writer.transport.abort()

    def stop(self):
        self._server.close()
        self.close_connections()

    async def _serve(self, reader, writer):
        self.connections += 1
        self._writers.add(writer)
        try:
            while True:
                start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
                method, path, _ = start.split()
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                if method == "GET":
                    await self._play(self._page(path), writer)
                    continue
                body = await reader.readexactly(int(headers["content-length"]))
                await self._reply(
                    self._choose(Seen(path, headers, _fields(headers, body))), reader, writer
                )
        except (asyncio.IncompleteReadError, OSError, RuntimeError):
            pass
        finally:
            self._writers.discard(writer)
            writer.transport.abort()

    def _page(self, path):
        if not self.healthy:
            return failure(503)
        names = [*self.models, *(self.loras or ())]
        models = {"data": [{"id": name, "max_model_len": self.context_tokens} for name in names]}
        return self.pages.get(path) or Answer([json.dumps(models).encode()], headers={})

    def _choose(self, seen):
        """The gateway's own canaries are kept apart from the requests of a test."""
        if seen.path.endswith("_lora_adapter"):
            return self._change_loras(seen.body)
        if seen.path in self.pages:
            self.seen.append(seen)
            return self.pages[seen.path]
        if _is_canary(seen.body):
            self.canaries += 1
            return self.canary
        self.seen.append(seen)
        answer = self._script.popleft() if self._script else self.default
        return answer(seen.body) if callable(answer) else answer

    def _change_loras(self, body):
        if self.loras is None:
            return Answer([b'{"detail": "Not Found"}'], 404)
        if path := body.get("lora_path"):
            self.loras[body["lora_name"]] = path
        else:
            del self.loras[body["lora_name"]]
        return Answer([b"Success"], headers={})

    async def _reply(self, answer, reader, writer):
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        self.open_replies += 1
        playing = asyncio.create_task(self._play(answer, writer, end=False))
        closed = asyncio.create_task(reader.read(1))
        try:
            await asyncio.wait([playing, closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.open_replies -= 1
            was_closed = closed.done()
            playing.cancel()
            closed.cancel()
            await asyncio.gather(playing, closed, return_exceptions=True)
        if was_closed:
            raise ConnectionResetError
        writer.write(b"0\r\n\r\n")

    async def _play(self, answer, writer, end=True):
        headers = answer.headers | {"transfer-encoding": "chunked"}
        head = f"HTTP/1.1 {answer.status} X\r\n" + "".join(
            f"{k}: {v}\r\n" for k, v in headers.items()
        )
        unsent = head.encode() + b"\r\n"
        for step in answer.steps:
            if isinstance(step, bytes):
                writer.write(b"%b%x\r\n%b\r\n" % (unsent, len(step), step))
                unsent = b""
                await writer.drain()
            elif step is DROP:
                await asyncio.sleep(0.02)
                writer.transport.abort()
                return
            elif isinstance(step, float):
                await asyncio.sleep(step)
            else:
                await (asyncio.Event() if step is HANG else step).wait()
        if end:
            writer.write(unsent + b"0\r\n\r\n")
