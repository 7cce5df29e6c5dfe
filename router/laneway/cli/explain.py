"""Shows where a request would go, and why."""

from rich.console import Console
from rich.table import Table

from laneway.cli.connect import connected
from laneway.client import GenerateRequest


def run_explain(address: str, request: GenerateRequest, unary: bool) -> None:
    with connected(address, request) as client:
        answer = client.explain(request, unary=unary, timeout_s=10)
    table = Table("backend", "hardware", "predicted TTFT", "dollars", "verdict")
    for candidate in answer.candidates:
        is_open = candidate.HasField("predicted_ttft")
        ttft = f"{candidate.predicted_ttft.ToMilliseconds():,} ms" if is_open else ""
        cached = f" ({candidate.cached_tokens:,} cached)" if candidate.cached_tokens else ""
        cost = f"${candidate.cost_dollars:.6f}" if candidate.cost_dollars else ""
        verdict = candidate.reason
        if candidate.HasField("move_cost"):
            verdict += f" (a move costs {candidate.move_cost.ToMilliseconds():,} ms)"
        table.add_row(candidate.backend, candidate.hardware, ttft + cached, cost, verdict)
    console = Console(highlight=False, markup=False)
    if answer.requested_model:
        console.print(f"model:   {answer.model} (for {answer.requested_model})")
    for passed_over in answer.fallbacks:
        console.print(f"not:     {passed_over}")
    console.print(f"class:   {answer.latency_class} ({answer.class_reason})")
    console.print(f"backend: {answer.backend or 'none'} ({answer.reason})")
    console.print(table)
