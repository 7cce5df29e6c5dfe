"""The subcommands and their flags. The work of each is in a module of its own."""

import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer.core import TyperGroup

from laneway.cli import admin_commands, job_commands, options, state_commands
from laneway.cli.options import (
    DEFAULT_ADDRESS,
    Address,
    LatencyClass,
    MaxTokens,
    Model,
    as_text,
    plain_errors,
)

# grpcio reads these when first imported. The gateway forks only to run other programs.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


class _Commands(TyperGroup):
    invoke = plain_errors()(TyperGroup.invoke)


app = typer.Typer(
    cls=_Commands,
    help="Laneway routes each LLM request by how much its latency matters.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"laneway {version('laneway')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def serve(
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The configuration. By default, a small model is run."),
    ] = None,
    log_level: Annotated[
        Literal["info", "warning", "error"], typer.Option(help="`info` logs every request.")
    ] = "info",
) -> None:
    """Run the gateway."""
    from laneway.cli.serve import run_gateway

    run_gateway(config, log_level)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    probe: Annotated[
        bool, typer.Option("--probe", help="Also ask each backend for its health and models.")
    ] = False,
) -> None:
    """Validate a configuration, and show where each class can go."""
    from laneway.cli.check import run_check

    if not run_check(file, strict, probe):
        raise typer.Exit(1)


@app.command()
def schema() -> None:
    """Print the configuration's JSON Schema. It covers every installed adapter."""
    from laneway.config.json_schema import config_schema

    typer.echo(json.dumps(config_schema(), indent=2))


@app.command()
def chat(
    message: Annotated[
        str | None, typer.Argument(help="A single question. Omit it to chat, or to pipe one in.")
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    model: Model = "",
    latency_class: LatencyClass = "",
    system: Annotated[str, typer.Option(callback=as_text, help="A system message.")] = "",
    max_tokens: MaxTokens = None,
    temperature: float | None = None,
) -> None:
    """Talk to a model through the gateway. The API key is read from LANEWAY_API_KEY."""
    from laneway.cli.chat import run_chat
    from laneway.client import GenerateRequest, Message

    request = GenerateRequest(
        model=model,
        messages=[Message(role="system", content=system)] if system else [],
        latency_class=latency_class,
        max_tokens=max_tokens,
        temperature=temperature,
    )
    run_chat(address, request, message)


app.command()(job_commands.batch)
app.command()(job_commands.tune)
app.add_typer(job_commands.jobs, name="jobs")
app.command()(admin_commands.usage)
app.command()(admin_commands.why)
app.add_typer(admin_commands.keys, name="keys")
app.add_typer(admin_commands.backends, name="backends")
app.command()(state_commands.backup)
app.command()(state_commands.restore)


@app.command()
def explain(
    message: Annotated[
        str, typer.Argument(callback=as_text, help="The prompt, or `-` for standard input.")
    ] = "Hi",
    address: Address = DEFAULT_ADDRESS,
    model: Model = "",
    latency_class: LatencyClass = "",
    user: Annotated[str, typer.Option(callback=as_text, help="The end user's name.")] = "",
    max_tokens: MaxTokens = None,
    stream: Annotated[bool, typer.Option(help="Whether the caller would stream.")] = True,
) -> None:
    """Ask a running gateway where a request would go now, and why. Nothing is generated."""
    from laneway.cli.explain import run_explain
    from laneway.client import GenerateRequest

    request = GenerateRequest(
        model=model, latency_class=latency_class, user=user, max_tokens=max_tokens
    )
    text = options.read_stdin() if message == "-" else message
    request.messages.add(role="user", content=text)
    run_explain(address, request, unary=not stream)


@app.command()
def simulate(
    config: Annotated[Path, typer.Option(metavar="FILE", help="The fleet and its policy.")],
    trace: options.Traces = None,
    bulk: Annotated[
        int, typer.Option(min=0, max=10_000, help="The number of concurrent batch calls to add.")
    ] = 0,
    model: Annotated[str, typer.Option(help="The model, if the trace names none.")] = "",
    start: options.Start = 0,
    seconds: options.Seconds = 120,
    speed: options.Speed = 1,
    devices: options.Devices = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
    plot: options.Plot = None,
) -> None:
    """Simulate traffic on modelled devices. The report compares Laneway with simpler routers."""
    from laneway.cli.simulate import build_scenario, run_simulation
    from laneway.cli.traffic import Traffic
    from laneway.config.loading import load_config

    traffic = Traffic(trace or ["bursty"], start, seconds, speed)
    scenario = build_scenario(load_config(config), traffic, bulk, devices, seed, model)
    run_simulation(scenario, as_json, plot)


@app.command()
def plan(
    prices: Annotated[Path, typer.Option(metavar="FILE", help="The price list and the targets.")],
    trace: options.Traces = None,
    max_trials: Annotated[int, typer.Option(min=1, help="The most fleets to try per search.")] = 60,
    start: options.Start = 0,
    seconds: options.Seconds = 120,
    speed: options.Speed = 1,
    devices: options.Devices = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
    plot: options.Plot = None,
) -> None:
    """Find the cheapest fleet that meets the targets. It may mix GPUs, TPUs and LPU quota."""
    from laneway.cli.plan import run_plan
    from laneway.cli.traffic import Traffic

    traffic = Traffic(trace or ["bursty"], start, seconds, speed)
    found = run_plan(prices, traffic, devices, seed, max_trials, as_json, plot)
    raise typer.Exit(0 if found else 1)


@app.command()
def demo(
    fleet: Annotated[
        bool,
        typer.Option("--fleet", help="Show the status page over emulated GPUs, a TPU and an LPU."),
    ] = False,
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="The duration of --fleet.")] = 120,
) -> None:
    """Run chats and a batch job on a small local model. Then show TTFT by class."""
    from laneway.cli.demo import run_demo
    from laneway.client import LanewayError
    from laneway.tools.fleet_demo.show import run_fleet_demo

    with plain_errors(LanewayError):
        if fleet:
            run_fleet_demo(seconds)
        else:
            run_demo()
