"""Fine-tunes a small model through a gateway. Its argument is the `bin` folder that has Ray."""

import asyncio
import os
import tempfile
from pathlib import Path

import typer
import uvloop

from laneway.cli.options import plain_errors
from laneway.cli.training_demo.examples import write_examples
from laneway.cli.training_demo.local_ray import local_ray
from laneway.cli.tune import run_tune
from laneway.client import JobSpec, LanewayError, TuningSpec
from laneway.config.schema import Config
from laneway.gateway import Gateway
from laneway.telemetry.logs import configure_logging

MODELS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}


async def _demonstrate(folder: Path, url: str) -> None:
    trainer = {"name": "ray", "url": url, "api_key_env": "DEMO_RAY_KEY", "gpus": 0}
    config = Config.model_validate(
        {
            "listen": dict.fromkeys(("grpc", "http", "admin"), "127.0.0.1:0"),
            "state": str(folder / "state"),
            "backends": [{"name": "embedded", "adapter": "local", "models": MODELS}],
            "trainers": [trainer | {"models": MODELS, "folder": folder}],
        }
    )
    gateway = Gateway(config)
    async with gateway.running():
        await gateway.probed()
        spec = JobSpec(tuning=TuningSpec(name="radio", epochs=3, learning_rate=1e-3))
        examples = write_examples(folder / "radio.jsonl")
        await asyncio.to_thread(run_tune, str(gateway.addresses["grpc"]), examples, spec)


def main(programs: Path) -> None:
    configure_logging("warning")
    typer.echo("Starting Ray on loopback, to fine-tune SmolLM2-135M on this machine's CPU...")
    with (
        plain_errors(LanewayError),
        tempfile.TemporaryDirectory() as folder,
        local_ray(programs.absolute()) as (url, os.environ["DEMO_RAY_KEY"]),
    ):
        uvloop.run(_demonstrate(Path(folder), url))
    typer.echo("The demo has no vLLM to serve it, and has removed its files. See docs/tuning.md.")


if __name__ == "__main__":
    typer.run(main)
