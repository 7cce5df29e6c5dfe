"""Finds a pool's members by looking up its name again and again."""

import asyncio
import socket

from laneway.core.pools import Member
from laneway.fleet.source import Source

LOOK_EVERY_S, TIMEOUT_S = 2.0, 5.0
#: An address stays a member until this many answers in a row have left it out.
ABSENCES = 3

_NO_SUCH_NAME = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


class DnsName(Source):
    async def run(self) -> None:
        # For each member's address, how many answers in a row have left it out.
        absences: dict[str, int] = {}
        while True:
            try:
                found = await resolve(self.name)
            except (OSError, UnicodeError) as error:  # The latter is for a malformed name.
                self._set_fault(f"{self.name} does not resolve: {str(error) or 'no answer'}")
            else:
                kept = {old: times + 1 for old, times in absences.items() if times + 1 < ABSENCES}
                absences = kept | dict.fromkeys(found, 0)
                self._set_members(map(Member, absences))
                self._set_fault("")
            await asyncio.sleep(LOOK_EVERY_S)


async def resolve(host: str) -> set[str]:
    """A server may have both kinds of address, so IPv6 is used only if there is no IPv4."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(TIMEOUT_S):
            answers = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_SUCH_NAME:  # A headless Service with no ready pod.
            return set()
        raise
    addresses = {str(answer[4][0]) for answer in answers}
    return {address for address in addresses if ":" not in address} or addresses
