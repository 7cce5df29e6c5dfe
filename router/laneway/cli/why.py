"""Prints what became of a request."""

import typer
from google.protobuf.json_format import MessageToDict

from laneway.cli.connect import call_admin
from laneway.cli.reports import print_json
from laneway.cli.text import local_time, one_line, print_table, sentence
from laneway.core.text import short_duration
from laneway.v1 import admin_pb2 as pb

_DISAGGREGATED_PHASES = "prefill", "transfer", "first_step"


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
    for name, value in lines:
        if value:
            typer.echo(f"{name:<21}{one_line(value)}")
    typer.echo()
    times = "Sent after", "Predicted first token", "Actual first token", "Total time"
    numbers = *times, "Prompt tokens", "Cached tokens", "Output tokens"
    print_table(
        ("Backend tried", *numbers, "Outcome", "Why it was tried"),
        list(map(_attempt, report.attempts)),
        "The request reached no backend.",
        numbers,
    )
    for each in report.attempts:
        if each.HasField("prefill_time"):
            prefill, transfer, step = (_time(each, f"{n}_time") for n in _DISAGGREGATED_PHASES)
            line = (
                f"The request was disaggregated. The prefill on {each.prefill_backend} took "
                f"{prefill}, the KV cache transfer took {transfer}, and the first decode step on "
                f"{each.backend} took about {step}."
            )
            typer.echo(f"\n{one_line(line)}")
    if others := [(o.backend, _time(o, "predicted_ttft"), o.reason) for o in report.other_backends]:
        typer.echo()
        headings = "Backend not chosen", "Predicted first token", "Why not"
        print_table(headings, others, "", headings[1:2])


def _attempt(each: pb.AttemptReport) -> list[str]:
    expected = f" ({each.expected_cached_tokens:,} expected)" if each.expected_cached_tokens else ""
    return [
        each.backend,
        *(_time(each, name) for name in ("start_offset", "predicted_ttft", "ttft", "total_time")),
        f"{each.prompt_tokens:,}",
        f"{each.cached_tokens:,}{expected}",
        f"{each.completion_tokens:,}",
        each.outcome,
        sentence(each.reason),
    ]


def _time(message: pb.RequestReport | pb.AttemptReport | pb.BackendVerdict, field: str) -> str:
    if not message.HasField(field):  # type: ignore[arg-type]
        return ""
    return short_duration(getattr(message, field).ToTimedelta().total_seconds())
