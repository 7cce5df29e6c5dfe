import pytest

from tests.support.jobs import echo


@pytest.fixture
async def rig(serve, backend, state):
    """A gateway on each kind of store, whose backend answers each prompt with itself."""
    backend.default = echo
    price = {"input_per_mtok": 1000, "output_per_mtok": 0}
    return await serve({"name": "only", "url": backend.url, "price": price}, state=state)
