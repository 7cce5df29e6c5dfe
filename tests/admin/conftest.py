import pytest

from tests.support.admin import ADMIN, TENANTS, Commands


@pytest.fixture
async def company(serve, backend, monkeypatch):
    """Starts a gateway with an admin, and the tenants `a` and `b`, whose keys are their names."""
    for name in ("a", "b", "admin"):
        monkeypatch.setenv(name, name)
    monkeypatch.setattr("laneway.admin.controls.READ_EVERY_S", 0.05)
    monkeypatch.setattr("laneway.admin.controls.SETTLED_AFTER_S", 0.1)
    monkeypatch.setattr("laneway.admin.ledger.WRITE_EVERY_S", 0.05)

    async def start(*backends, **keys):
        backends = backends or [{"name": "gpu", "url": backend.url}]
        rig = await serve(*backends, **{"admin": ADMIN, "tenants": TENANTS} | keys)
        rig.run = Commands(rig.address)
        return rig

    return start
