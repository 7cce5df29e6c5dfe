"""Prints what became of a request."""

import typer
from google.protobuf.json_format import MessageToDict

from laneway.cli.connect import call_admin
from laneway.cli.reports import print_json
from laneway.cli.text import local_time, one_line, print_table
from laneway.core.text import short_duration
from laneway.v1 import admin_pb2 as pb

_SPLIT_PHASES = "prefill", "transfer", "first_step"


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
    asked = f" (for {report.requested_model})" if report.requested_model else ""
    due = f", due at {target}" if (target := _time(report, "ttft_target")) else ""
    lines = [
        ("outcome", f"{report.outcome.replace('_', ' ')}: {report.summary}"),
        ("arrived", f"{local_time(report.arrival_time)}, at {report.replica}"),
        ("tenant", report.tenant and f"{report.tenant} ({report.key_id})"),
        ("model", report.model + asked),
        *(("not", each) for each in report.fallbacks),
        ("class", report.latency_class and f"{report.latency_class} ({report.class_reason})"),
        (
            "queue",
            _time(report, "queue_time") + (report.queue_reason and f" ({report.queue_reason})"),
        ),
        ("TTFT", (_time(report, "ttft") or "none") + due),
        ("total", _time(report, "total_time")),
    ]
    for name, value in lines:
        if value:
            typer.echo(f"{name:<9}{one_line(value)}")
    typer.echo()
    headings = "attempt on", "from", "predicted", "prefill", "took", "prompt", "cached", "reply"
    print_table(
        (*headings, "outcome", "why there"),
        list(map(_attempt, report.attempts)),
        "It reached no backend.",
        headings[1:],
    )
    for each in report.attempts:
        if each.HasField("prefill_time"):
            prefill, transfer, step = (_time(each, f"{name}_time") for name in _SPLIT_PHASES)
            line = f"{prefill} of prefill on {each.prefill_backend}, {transfer} of transfer, "
            line += f"and about {step} for the first step on {each.backend}"
            typer.echo(f"\n{'split':<9}{one_line(line)}")
    if others := [(o.backend, _time(o, "predicted_ttft"), o.reason) for o in report.other_backends]:
        typer.echo()
        print_table(("not on", "predicted", "because it"), others, "", ["predicted"])


def _attempt(each: pb.AttemptReport) -> list[str]:
    expected = (
        f" of {each.expected_cached_tokens:,} expected" if each.expected_cached_tokens else ""
    )
    return [
        each.backend,
        *(_time(each, name) for name in ("start_offset", "predicted_ttft", "ttft", "total_time")),
        f"{each.prompt_tokens:,}",
        f"{each.cached_tokens:,}{expected}",
        f"{each.completion_tokens:,}",
        each.outcome,
        each.reason,
    ]


def _time(message: pb.RequestReport | pb.AttemptReport | pb.BackendVerdict, field: str) -> str:
    if not message.HasField(field):  # type: ignore[arg-type]
        return ""
    return short_duration(getattr(message, field).ToTimedelta().total_seconds())
