"""Shows where a request would go, and why."""

from rich.console import Console
from rich.table import Table

from laneway.cli.connect import connected
from laneway.cli.text import sentence
from laneway.client import GenerateRequest


def run_explain(address: str, request: GenerateRequest, unary: bool) -> None:
    with connected(address, request) as client:
        answer = client.explain(request, unary=unary, timeout_s=10)
    table = Table("Backend", "Hardware", "Predicted\nfirst token", "Price", "Verdict")
    for candidate in answer.candidates:
        is_open = candidate.HasField("predicted_ttft")
        ttft = f"{candidate.predicted_ttft.ToMilliseconds():,} ms" if is_open else ""
        price = f"${candidate.cost_dollars:.6f}" if candidate.cost_dollars else ""
        verdict = candidate.reason
        if candidate.HasField("move_cost"):
            move_ms = candidate.move_cost.ToMilliseconds()
            verdict += f" Moving the session here would add {move_ms:,} ms of delay in all."
        table.add_row(candidate.backend, candidate.hardware, ttft, price, verdict)
    console = Console(highlight=False, markup=False)
    if answer.requested_model:
        console.print(f"The model {answer.model} would answer for {answer.requested_model}.")
    for passed_over in answer.fallbacks:
        console.print(f"It would fall back from {passed_over}.")
    console.print(f"The latency class is {answer.latency_class} ({answer.class_reason}).")
    where = f"The backend would be {answer.backend}." if answer.backend else "No backend is chosen."
    console.print(where, sentence(answer.reason))
    console.print(table)
    console.print("The lowest cost wins. A cost of 1 stands for one missed latency target.")
