from tests.support.rig import HI


async def test_groq_gets_its_own_spelling_and_no_history_that_it_rejects(
    serve, backend, monkeypatch
):
    monkeypatch.setenv("GROQ_API_KEY", "gsk")
    url = f"{backend.url}/openai/v1/"
    rig = await serve({"name": "groq", "adapter": "groq", "url": url, "models": ["m"]})
    earlier = {"role": "assistant", "content": "a"}
    noise = {"reasoning_content": "hm", "tool_calls": None, "refusal": None}
    await rig.ask("http", messages=[earlier | noise, *HI], max_tokens=5, reasoning_format="hidden")
    (seen,) = backend.seen
    assert (seen.path, seen.headers["authorization"]) == (
        "/openai/v1/chat/completions",
        "Bearer gsk",
    )
    assert seen.body == {
        "model": "m",
        "messages": [earlier, *HI],
        "max_completion_tokens": 5,
        "reasoning_format": "hidden",
        "stream": True,
    }
