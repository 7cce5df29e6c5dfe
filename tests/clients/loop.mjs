// One tool loop with the Vercel AI SDK, on the provider that the argument names.
import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const anthropic = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` });
const shell = tool({
  inputSchema: z.object({ command: z.string() }),
  execute: async ({ command }) => command.replace("echo ", "").replace("$((6*7))", "42"),
});
const result = streamText({
  model: { openai, anthropic }[process.argv.at(-1)]("m"),
  prompt: "Say the word.",
  tools: { shell },
  stopWhen: stepCountIs(3),
  maxRetries: 0,
});
for await (const text of result.textStream) process.stdout.write(text);
