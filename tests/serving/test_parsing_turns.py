"""A large body takes its turn before it is weighed, and is charged once for all that it takes."""

import asyncio
from unittest import mock

import pytest

from laneway.core.errors import GatewayFull
from laneway.core.request import parsed_size
from laneway.policy.tenants import Tenants
from laneway.protocols.body import count_values
from laneway.serving.pacing import PARSED_BYTES_A_SECOND
from laneway.serving.permits import Permits
from laneway.serving.tenant_budgets import TenantBudgets


@pytest.fixture
def permits(monkeypatch):
    monkeypatch.setattr("laneway.serving.permits.monotonic", lambda: 0.0)
    monkeypatch.setattr(Permits, "has_company", lambda *_: True)
    monkeypatch.setattr(asyncio, "sleep", mock.AsyncMock())
    return Permits(Tenants([]), TenantBudgets(), 1 << 30, 1000)


@pytest.mark.parametrize(
    ("letters", "commas"), [(300_000, 15_000), (400_000, 15_000), (400_000, 0), (0, 50_000)]
)
async def test_a_body_over_the_free_size_is_charged_in_full(permits, letters, commas):
    body = b"x" * letters + b"," * commas
    with permits.hold_for("a") as entry:
        await entry.before_parsing(body, count_values)
    size = parsed_size(body, commas)
    assert permits.parsing._paid_until["a"] == pytest.approx(size / PARSED_BYTES_A_SECOND)


async def test_a_body_that_gets_no_turn_is_not_weighed(permits):
    permits.parsing.charge("a", 1 << 30, 0.0)
    with permits.hold_for("a") as entry, pytest.raises(GatewayFull):
        await entry.before_parsing(b"x" * (1 << 20), weigh := mock.Mock())
    weigh.assert_not_called()
