// Uses the server as a program would through Ollama's JavaScript client, and prints what it got.
import { pathToFileURL } from "node:url";

const [library, host, key] = process.argv.slice(2);
const { Ollama } = await import(pathToFileURL(library));
const ollama = new Ollama({ host, headers: { Authorization: `Bearer ${key}` } });
const options = { temperature: 0, num_predict: 40 };
const messages = [{ role: "user", content: "What is the capital of France? Be brief." }];
const parameters = { type: "object", properties: { on: { type: "boolean" } }, required: ["on"] };
const tools = [{ type: "function", function: { name: "set_lamp", parameters } }];

async function all(stream) {
  const parts = [];
  for await (const part of await stream) parts.push(part);
  return parts;
}

const [{ name: model }] = (await ollama.list()).models;
const mustCall = { ...options, tool_choice: "required", parallel_tool_calls: false };
const endless = await ollama.generate({ model, prompt: "Go on.", stream: true, options: { ignore_eos: true } });
await endless[Symbol.asyncIterator]().next();
endless.abort();
const results = {
  model,
  show: await ollama.show({ model }),
  ps: await ollama.ps(),
  version: await ollama.version(),
  pull: await all(ollama.pull({ model, stream: true })),
  whole: await ollama.chat({ model, messages, options }),
  streamed: await all(ollama.chat({ model, messages, options, stream: true })),
  thought: await ollama.chat({ model, messages, options: { ...options, num_predict: 4 }, think: true }),
  called: await all(ollama.chat({ model, messages, tools, options: mustCall, stream: true })),
  shaped: await ollama.generate({ model, prompt: "Is it on?", format: parameters, think: false, options, logprobs: true }),
  refused: await ollama.embed({ model, input: "a" }).catch((error) => [error.status_code, error.message]),
};
console.log(JSON.stringify(results));
