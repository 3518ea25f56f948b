// Takes a server's URL, a model and a dialect, and prints the answer after one tool call.
import { readFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, name, dialect] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "none" };
const openai = createOpenAI(settings);
const models = { chat: openai.chat, responses: openai, messages: createAnthropic(settings) };

const result = streamText({
  model: models[dialect](name),
  prompt: "Read the note.",
  tools: {
    read_note: tool({
      description: "Reads a note.",
      inputSchema: z.object({ path: z.string(), lines: z.number() }),
      execute: async ({ path }) => readFileSync(path, "utf8"),
    }),
  },
  stopWhen: stepCountIs(3),
  maxRetries: 0,
});
console.log(await result.text);
