"""Prints what became of a request."""

from collections.abc import Iterator

import typer
from google.protobuf.json_format import MessageToDict

from laneway.cli.connect import call_admin
from laneway.cli.reports import print_json
from laneway.cli.text import local_time, one_line, print_table, sentence
from laneway.core.text import short_duration
from laneway.v1 import admin_pb2 as pb


def show_why(address: str, request_id: str, as_json: bool) -> None:
    request = pb.GetRequestReportsRequest(request_id=request_id)
    reports = call_admin(address, "GetRequestReports", request).reports
    if as_json:
        options = {
            "preserving_proto_field_name": True,
            "always_print_fields_with_no_presence": True,
        }
        print_json([MessageToDict(each, **options) for each in reports])  # type: ignore[arg-type]
        return
    for number, report in enumerate(reports):
        if number:
            typer.echo("\nAn earlier request with the same id:\n")
        _print(report)


def _print(report: pb.RequestReport) -> None:
    asked = f", for a request that named {report.requested_model}" if report.requested_model else ""
    due = f", against a target of {target}" if (target := _time(report, "ttft_target")) else ""
    lines = [
        ("Outcome", f"{sentence(report.outcome.replace('_', ' '))} {sentence(report.summary)}"),
        ("Arrived", f"{local_time(report.arrival_time)}, at {report.replica}"),
        ("Tenant", report.tenant and f"{report.tenant}, with the key {report.key_id}"),
        ("Model", report.model + asked),
        *(("Fell back from", each) for each in report.fallbacks),
        (
            "Latency class",
            report.latency_class and f"{report.latency_class} ({report.class_reason})",
        ),
        ("Time in the queue", f"{_time(report, 'queue_time')}. {sentence(report.queue_reason)}"),
        ("Time to first token", (_time(report, "ttft") or "No token came") + due),
        ("Total time", _time(report, "total_time")),
    ]
    _print_lines(lines)
    if not report.attempts:
        typer.echo("\nThe request reached no backend.")
    for number, attempt in enumerate(report.attempts, start=1):
        typer.echo(f"\nAttempt {number}, on {one_line(attempt.backend)}")
        _print_lines([(f"  {name}", value) for name, value in _attempt(attempt)])
    if others := [(o.backend, _time(o, "predicted_ttft"), o.reason) for o in report.other_backends]:
        typer.echo()
        headings = "Backend not chosen", "Predicted first token", "Why not"
        print_table(headings, others, "", headings[1:2])


def _print_lines(lines: list[tuple[str, str]]) -> None:
    for name, value in lines:
        if value:
            typer.echo(f"{name:<21}{one_line(value)}")


def _attempt(each: pb.AttemptReport) -> Iterator[tuple[str, str]]:
    yield "Why this backend", sentence(each.reason)
    yield "Outcome", sentence(each.outcome)
    yield "Sent after", _time(each, "start_offset")
    first_token = _time(each, "ttft") or "None came"
    yield "First token", f"{first_token}, where {_time(each, 'predicted_ttft')} was predicted"
    if each.HasField("prefill_time"):
        yield "Prefill", f"{_time(each, 'prefill_time')}, on {each.prefill_backend}"
        yield "KV cache transfer", _time(each, "transfer_time")
        yield "First decode step", f"About {_time(each, 'first_step_time')}"
    yield "Total time", _time(each, "total_time")
    expected = f" ({each.expected_cached_tokens:,} expected)" if each.expected_cached_tokens else ""
    yield "Prompt tokens", f"{each.prompt_tokens:,}, with {each.cached_tokens:,} cached{expected}"
    yield "Output tokens", f"{each.completion_tokens:,}"


def _time(message: pb.RequestReport | pb.AttemptReport | pb.BackendVerdict, field: str) -> str:
    if not message.HasField(field):  # type: ignore[arg-type]
        return ""
    return short_duration(getattr(message, field).ToTimedelta().total_seconds())
