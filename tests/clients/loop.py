"""One tool loop with the Python SDK that the argument names. It prints all the text that came."""

import asyncio
import json
import sys

PROMPT = "Say the word."
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}


def shell(command: str) -> str:
    """Runs a command."""
    return command.replace("echo ", "").replace("$((6*7))", "42")


async def with_openai():
    import openai

    client, fields = openai.AsyncOpenAI(max_retries=0), {"input": PROMPT}
    tools = [{"type": "function", "name": "shell", "parameters": SCHEMA}]
    while fields["input"]:
        async with client.responses.stream(model="m", tools=tools, **fields) as stream:
            response = await stream.get_final_response()
        print(response.output_text)
        calls = [item for item in response.output if item.type == "function_call"]
        outputs = [
            {"type": "function_call_output", "call_id": call.call_id}
            | {"output": shell(**json.loads(call.arguments))}
            for call in calls
        ]
        fields = {"input": outputs, "previous_response_id": response.id}


async def with_anthropic():
    import anthropic

    client = anthropic.AsyncAnthropic(max_retries=0)
    messages, tools = (
        [{"role": "user", "content": PROMPT}],
        [{"name": "shell", "input_schema": SCHEMA}],
    )
    while messages[-1]["content"]:
        async with client.messages.stream(
            model="m", max_tokens=32_000, tools=tools, messages=messages
        ) as stream:
            print(await stream.get_final_text())
            blocks = (await stream.get_final_message()).content
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": shell(**block.input)}
            for block in blocks
            if block.type == "tool_use"
        ]
        messages += {"role": "assistant", "content": blocks}, {"role": "user", "content": results}


async def with_openai_agents():
    import agents

    agent = agents.Agent(name="test", model="m", tools=[agents.function_tool(shell)])
    run = agents.Runner.run_streamed(agent, PROMPT)
    async for _ in run.stream_events():
        pass
    print(agents.ItemHelpers.text_message_outputs(run.new_items))


async def with_pydantic_ai(model):
    import pydantic_ai

    async def drain(_, events):
        async for _ in events:
            pass

    run = await pydantic_ai.Agent(model, tools=[shell]).run(PROMPT, event_stream_handler=drain)
    print(*(p.content for m in run.all_messages() for p in m.parts if p.part_kind == "text"))


if __name__ == "__main__":
    asyncio.run(globals()[f"with_{sys.argv[1]}"](*sys.argv[2:]))
