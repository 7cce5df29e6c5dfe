"""Admits a request on its headers, and counts its slot and memory against its tenant."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Self

from laneway.core.errors import GatewayError, GatewayFull, InvalidRequest
from laneway.core.request import BODY_COPIES, parsed_size
from laneway.core.shares import FairShares
from laneway.policy.tenants import NOBODY, Credential, Tenants
from laneway.serving.pacing import FREE_PARSED_BYTES, ParsePacer, pause_after_s
from laneway.serving.tenant_budgets import TenantBudgets

MAX_OPEN_CALLS = 50_000
SPARE_DESCRIPTORS = 100
# The share of the process's memory that requests may hold. The rest is for code, gRPC's buffers and
# short-lived copies.
CALLS_MEMORY_SHARE = 1 / 3
# What a call takes with a small body and a short reply.
CALL_BYTES = 48 << 10
# The shares of the file descriptors for connections to backends, and for callers' connections to
# each server.
CALLS_DESCRIPTOR_SHARE, PORT_DESCRIPTOR_SHARES = 0.4, {"http": 0.4, "grpc": 0.2}
# A server may have one connection for each this much of the process's memory. Beneath TLS, uvloop
# hides up to 64 KiB of waiting writes, which were measured to take 1.2 MB in gRPC's small frames.
BYTES_A_CONNECTION, BYTES_A_TLS_CONNECTION = 128 << 10, {"http": 1 << 20, "grpc": 2 << 20}
SMALL_BODY_BYTES = 4 << 10
# A tenant counts as active for this long after a call.
ACTIVE_S = 10.0
# The share of requests' memory for those whose JWT is waiting for the issuer's signing keys.
UNVERIFIED_SHARE = 1 / 16
# No tenant can have this name.
_UNVERIFIED = "(unverified)"


class Permits:
    """Issues a `Permit` to each request, within the gateway's limits on slots and memory."""

    def __init__(
        self, tenants: Tenants, budgets: TenantBudgets, memory_bytes: int, descriptors: int
    ) -> None:
        """`memory_bytes` and `descriptors` are the limits of the whole process."""
        self.memory_limit_bytes = memory_bytes
        self._descriptors = max(10, descriptors - SPARE_DESCRIPTORS)
        self.slots = FairShares(
            min(MAX_OPEN_CALLS, int(self._descriptors * CALLS_DESCRIPTOR_SHARE))
        )
        self.memory = FairShares(int(memory_bytes * CALLS_MEMORY_SHARE))
        self.parsing = ParsePacer()
        self._budgets = budgets
        # The latest tenant to call, and when any other last did.
        self._latest, self._latest_at, self._other_at = "", -ACTIVE_S, -ACTIVE_S
        self.configure(tenants)

    def configure(self, tenants: Tenants) -> None:
        self.tenants = tenants
        self.slots.is_shared = self.memory.is_shared = tenants.are_several

    def max_connections(self, port_name: str, has_tls: bool) -> int:
        each_bytes = BYTES_A_TLS_CONNECTION[port_name] if has_tls else BYTES_A_CONNECTION
        share = int(self._descriptors * PORT_DESCRIPTOR_SHARES[port_name])
        most = min(MAX_OPEN_CALLS, share, self.memory_limit_bytes // each_bytes)
        return most + SPARE_DESCRIPTORS // 4

    def enter(self, credential: Credential, body_bytes: int, generates: bool) -> "Permit":
        """Takes a slot and memory for a call whose body has not been read, or raises why not."""
        name, now = credential.name, monotonic()
        if name != self._latest:
            self._latest, self._other_at = name, self._latest_at
        self._latest_at = now
        if generates and (account := credential.account or name) in self._budgets.budgets:
            self._budgets.check_not_spent(account)
        if BODY_COPIES * body_bytes > FREE_PARSED_BYTES and self.has_company(name):
            self.parsing.wait_s(name, now)
        if not self.slots.take(name, 1):
            raise GatewayFull(f"{self.whose_limit(self.slots)} on open requests is reached")
        permit = Permit(self, credential, name)
        try:
            permit.hold("call", CALL_BYTES)
            if body_bytes > SMALL_BODY_BYTES:
                permit.hold("body", BODY_COPIES * body_bytes)
        except GatewayError:
            permit.close()
            raise
        return permit

    def enter_unverified(self, refusal: GatewayError, body_bytes: int) -> "Permit":
        """Lets a call wait until its token can be verified, or with no room, raises `refusal`."""
        size_bytes = CALL_BYTES + body_bytes
        held_bytes = self.memory.by_tenant.get(_UNVERIFIED, 0)
        if held_bytes + size_bytes > UNVERIFIED_SHARE * self.memory.size:
            raise refusal
        (permit := self.hold_for(_UNVERIFIED)).hold("call", size_bytes)
        return permit

    def hold_for(self, tenant: str) -> "Permit":
        """Opens a permit for the gateway's own work on a tenant's behalf. It takes no slot."""
        return Permit(self, NOBODY, tenant, slots=0)

    def has_company(self, tenant: str) -> bool:
        """Whether another tenant has a call open, or has lately made one."""
        others_at = self._other_at if tenant == self._latest else self._latest_at
        others_open = self.slots.used > self.slots.by_tenant.get(tenant, 0)
        return others_open or monotonic() - others_at < ACTIVE_S

    @staticmethod
    def whose_limit(shares: FairShares) -> str:
        return "the tenant's share of the limit" if shares.is_shared else "the gateway's limit"


class Permit:
    """The slot and memory that one request holds. Its creator must close it, as `with` does."""

    __slots__ = ("_parts", "_permits", "_slots", "credential", "held_bytes", "name", "tenant")

    def __init__(self, permits: Permits, credential: Credential, name: str, slots: int = 1) -> None:
        self.credential, self.tenant = credential, credential.tenant
        self.name, self._slots = name, slots
        self.held_bytes = 0
        self._permits: Permits | None = permits
        self._parts: dict[str, int] = {}

    def hold(self, part: str, size_bytes: int, must: bool = False) -> None:
        """Sets how much memory one part of the request holds, or raises if there is no room.

        With `must`, the memory is already in use, so it is counted and never refused.
        """
        if not self._permits:
            return
        memory, more = self._permits.memory, size_bytes - self._parts.get(part, 0)
        if must or more <= 0:
            memory.add(self.name, more)
        elif not memory.take(self.name, more):
            if not memory.could_fit(self.held_bytes + more):
                raise InvalidRequest(f"the {part} is too large for this gateway's memory")
            raise GatewayFull(f"{Permits.whose_limit(memory)} on memory is reached")
        self._parts[part] = size_bytes
        self.held_bytes += more

    async def before_parsing(
        self, body: bytes, count_values: Callable[[bytes], int] | None
    ) -> None:
        """Waits until the tenant may parse a body, and reserves the memory for its JSON."""
        await self.take_turn(plain_bytes := BODY_COPIES * len(body))  # Even weighing it takes time.
        if not count_values:
            return
        self.hold("body", parsed_bytes := parsed_size(body, count_values(body)))
        if plain_bytes > FREE_PARSED_BYTES:  # It has had its turn, and owes only the difference.
            self.charge_parsing(parsed_bytes, plain_bytes)
            await self.give_way()
        else:
            await self.take_turn(parsed_bytes)

    async def take_turn(self, parsed_bytes: int) -> None:
        """Waits until the tenant may parse this many bytes, and charges the tenant for them."""
        if parsed_bytes > FREE_PARSED_BYTES:
            wait_s = self.parsing_wait_s()
            self.charge_parsing(parsed_bytes)
            await asyncio.sleep(wait_s + pause_after_s(parsed_bytes))

    async def give_way(self) -> None:
        """Lets other requests run between two steps of work on a large request."""
        if self.held_bytes > FREE_PARSED_BYTES:
            await asyncio.sleep(pause_after_s(self.held_bytes))

    def parsing_wait_s(self) -> float:
        permits = self._permits
        return (
            permits.parsing.wait_s(self.name, monotonic())
            if permits and permits.has_company(self.name)
            else 0.0
        )

    def charge_parsing(self, parsed_bytes: int, paid_bytes: int = 0) -> None:
        if (permits := self._permits) and permits.has_company(self.name):
            permits.parsing.charge(self.name, parsed_bytes, monotonic(), paid_bytes)

    def close(self) -> None:
        if permits := self._permits:
            self._permits = None
            permits.slots.add(self.name, -self._slots)
            permits.memory.add(self.name, -self.held_bytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
