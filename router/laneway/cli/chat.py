"""A conversation in the terminal. Replies go to standard output, all else to standard error."""

import contextlib
import sys

import typer

from laneway.cli.connect import connected
from laneway.cli.options import as_text, read_stdin
from laneway.cli.text import strip_controls
from laneway.client import Client, GenerateRequest, LanewayError
from laneway.core.errors import SetupError
from laneway.v1.inference_pb2 import Finish, Route


def run_chat(address: str, request: GenerateRequest, message: str | None) -> None:
    with connected(address, request) as client:
        if message is None and sys.stdin.isatty():
            _converse(client, request)
        else:
            text = read_stdin() if message is None else message
            if not text.strip():
                raise SetupError("the message is empty")
            ask(client, request, text)


def ask(client: Client, request: GenerateRequest, question: str) -> None:
    """Streams one answer, and adds the turn to `request` if it ends well."""
    turn = GenerateRequest()
    turn.CopyFrom(request)
    turn.messages.add(role="user", content=as_text(question))
    answer, route = "", Route()
    for response in client.generate(turn):
        if response.HasField("route"):
            route = response.route
        typer.secho(_printable(response.delta.reasoning), nl=False, dim=True, err=True)
        typer.echo(_printable(response.delta.text), nl=False)
        answer += response.delta.text
        if response.HasField("finish"):
            typer.echo()
            typer.secho(_summary(route, response.finish), dim=True, err=True)
    request.messages.append(turn.messages[-1])
    request.messages.add(role="assistant", content=answer)


def _converse(client: Client, request: GenerateRequest) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing and history
    typer.secho(f"{request.model}. Ctrl-C stops a reply; Ctrl-D leaves.", dim=True, err=True)
    while True:
        try:
            question = input("> ")
        except (EOFError, KeyboardInterrupt):
            typer.echo()
            return
        try:
            if question.strip():
                ask(client, request, question)
        except KeyboardInterrupt:
            typer.echo()
        except LanewayError as error:
            typer.echo(f"\nerror: {error}", err=True)


def _printable(text: str) -> str:
    """Strips control characters for a terminal, which a model must not be able to drive."""
    return strip_controls(text) if sys.stdout.isatty() else text


def _summary(route: Route, finish: Finish) -> str:
    ttft_ms = finish.ttft.ToMilliseconds()
    return (
        f"[{route.latency_class} on {route.backend} ({route.hardware}): first token in "
        f"{ttft_ms} ms, {finish.usage.completion_tokens} tokens, {finish.reason}]"
    )
