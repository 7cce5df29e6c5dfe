import pytest

from laneway.config.plugins import find_adapter


@pytest.fixture
async def adapter(backend):
    """Makes built-in adapters, by name, that talk to `backend`."""
    made = []

    def make(name, **keys):
        kind = find_adapter(name)
        keys = {"url": backend.url, "models": ["m"], "api_key_env": None} | keys
        made.append(kind(kind.Settings(name="a", adapter=name, **keys)))
        return made[-1]

    yield make
    for each in made:
        await each.close()
