"""The admin's commands, run in this process against a gateway."""

import asyncio
import json

from typer.testing import CliRunner

from laneway.cli.main import app

ADMIN = {"api_key_env": "admin"}
TENANTS = [{"name": name, "api_key_env": name} for name in "ab"]


class Commands:
    def __init__(self, address):
        self._address = address

    async def __call__(self, *words, key="admin", status=0):
        """Returns what the command printed."""
        options = {"env": {"LANEWAY_API_KEY": key, "LANEWAY_ADDRESS": self._address}}
        result = await asyncio.to_thread(CliRunner().invoke, app, words, **options)
        assert result.exit_code == status, result.output
        return result.output

    async def json(self, *words, **options):
        return json.loads(await self(*words, "--json", **options))
