"""Validates a configuration, and optionally probes its backends."""

import asyncio
import os
import ssl
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import typer

from laneway.adapter import Adapter, BackendSettings, Status
from laneway.cli.text import one_line
from laneway.cluster.redis_transport import RedisTransport
from laneway.config.loading import load_config
from laneway.config.plugins import find_adapter
from laneway.config.schema import Config
from laneway.config.sections import files_of
from laneway.core.errors import GatewayError, SetupError
from laneway.core.files import tls_context
from laneway.fleet.backend import probe_adapter
from laneway.fleet.discovery import sample_pods
from laneway.fleet.thermal import try_reading
from laneway.policy.overview import describe_routing
from laneway.policy.pairs import mismatches
from laneway.policy.signing_keys import discover_keys, read_key_set
from laneway.policy.tenants import Tenants
from laneway.policy.warnings import absent_secrets, doubtful_targets, find_warnings

MODELS_TIMEOUT_S = 30.0

_Finding = tuple[bool, str]


def run_check(path: Path, strict: bool, probe: bool) -> bool:
    """Returns whether the file has passed."""
    config = load_config(path)
    warnings = list(find_warnings(config))
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)
    for note in (*absent_secrets(config), *doubtful_targets(config)):
        typer.echo(f"note: {note}", err=True)
    for line in describe_routing(config):
        typer.echo(line)
    findings = [(False, fault) for fault in _faulty_secrets(config)]
    findings += asyncio.run(_probe_all(config)) if probe else []
    for good, finding in dict.fromkeys(findings):
        typer.echo(one_line(finding if good else f"error: {finding}"), err=not good)
    return all(good for good, _ in findings) and not (strict and warnings)


def _faulty_secrets(config: Config) -> Iterator[str]:
    """Reads the keys and certificates that are on this machine, as the gateway would."""
    tenants = [each for each in config.tenants if _is_here(each.api_key_env, each.api_key_file)]
    admin = config.admin
    has_admin = admin and _is_here(admin.api_key_env, admin.api_key_file)
    readers: list[Callable[[], object]] = []
    try:
        yield from Tenants(tenants, admin if has_admin else None).problems
    except SetupError as error:
        yield str(error)
    if (tls := config.tls) and _is_here(None, tls.client_ca, tls.cert, tls.key):
        readers.append(
            partial(tls_context, ssl.Purpose.CLIENT_AUTH, tls.client_ca, tls.cert, tls.key, "tls")
        )
    if config.jwt and (key_set := config.jwt.jwks_file) and _is_here(None, key_set):
        readers.append(partial(read_key_set, key_set))
    for backend in config.backends:
        if all(map(_is_here, backend.variables())) and _is_here(None, *files_of(backend)):
            readers += backend.api_key, backend.extra_headers, backend.ssl_context
    if (store := config.coordination) and _is_here(store.password_env):
        readers.append(partial(RedisTransport, store))  # It connects only when it is used.
    for read in readers:
        try:
            read()
        except SetupError as error:
            yield str(error)


def _is_here(variable: str | None, *paths: Path | None) -> bool:
    is_set = not variable or bool(os.environ.get(variable))
    return is_set and all(os.access(path, os.R_OK) for path in paths if path)


async def _probe_all(config: Config) -> list[_Finding]:
    formats: dict[str, str] = {}
    kinds = partial(_probe, formats=formats), _probe_exporter
    backends, of_pools = await sample_pods(config)
    each = await asyncio.gather(*(probe(b) for b in backends for probe in kinds))
    findings = of_pools + [finding for findings in each for finding in findings]
    if config.jwt and not config.jwt.jwks_file:
        findings.append(await _probe_issuer(config.jwt.issuer))
    if config.tracing and not find_spec("opentelemetry"):
        findings.append((False, "tracing needs Laneway's `otel` extra"))
    return findings + [(False, mismatch) for mismatch in mismatches(config, formats)]


async def _probe(settings: BackendSettings, formats: dict[str, str]) -> list[_Finding]:
    """Probes a backend without generating tokens, and records its cache format in `formats`."""
    name = f"backend {settings.name}"
    if not (getattr(settings, "url", None) or settings.is_hosted()):
        return [(True, f"{name} has no `url`, and is not probed")]
    try:
        adapter = find_adapter(settings.adapter)(settings)
        try:
            await adapter.start()
            if isinstance(status := await probe_adapter(adapter), Status):
                formats[settings.entry] = status.cache_format
                if fault := await _fault_in_models(adapter):
                    return [(False, f"{name} cannot be used: {fault}")]
            return list(_judge(name, settings, status))
        finally:
            await adapter.close()
    except SetupError as error:
        return [(False, str(error))]


async def _fault_in_models(adapter: Adapter) -> str:
    try:
        async with asyncio.timeout(MODELS_TIMEOUT_S):
            await adapter.check_models()
    except TimeoutError:
        return f"no answer about its models in {MODELS_TIMEOUT_S:g} s"
    except GatewayError as error:
        return error.cause
    return ""


async def _probe_issuer(issuer: str) -> _Finding:
    try:
        keys = await asyncio.to_thread(discover_keys, issuer)
    except SetupError as error:
        return False, str(error)
    return bool(keys), f"the issuer {issuer} can be reached; its keys for signing: {len(keys)}"


async def _probe_exporter(settings: BackendSettings) -> list[_Finding]:
    if not settings.dcgm:
        return []
    reading, problem = await try_reading(settings.dcgm, None)
    said = f"is at {reading.celsius:g} C" if reading else f"has no GPU telemetry: {problem}"
    return [(bool(reading), f"backend {settings.name} {said}")]


def _judge(name: str, settings: BackendSettings, status: Status | str) -> Iterator[_Finding]:
    if isinstance(status, str):
        yield False, f"{name} is down: {status}"
        return
    listed = ", ".join(list(status.models)[:20])
    if status.warning:
        listing = f"; it lists {listed}" if listed else ", so its health and its models are unknown"
        yield True, f"{name} can be reached, but {status.warning}{listing}"
    else:
        paused = ", but is paused," if status.paused else ","
        yield True, f"{name} answers its health check{paused} and lists {listed or 'no model'}"
    if status.models and (absent := sorted(set(settings.models.values()) - set(status.models))):
        yield False, f"{name} does not list {', '.join(absent)}"
