// From a chat to a request, and from the stream to an answer.
import { hasFailed } from "./chat.js";
import { Unreachable, chunks, hasKey, request } from "./server.js";
import { inOurWords } from "./settings.js";

const ROUTE = "v1/chat/completions";
const FOR_THIS_PAGE = { stream: true, return_progress: true, timings_per_token: true, logprobs: true, top_logprobs: 5 };
const LONGEST_ARGUMENT = 100_000; // Linux takes no more than 128 kB in one

export const blankAnswer = (model, seed, biases) => ({ role: "assistant", text: "", thinking: "", calls: [], tokens: [], model, seed, biases });

// A question that got only an error is left out, or one that is too long would fail every later message.
export const isLeftOut = (message, next) => hasFailed(message) || (message.role !== "assistant" && hasFailed(next));

function asSent(message) {
  if (message.role === "tool") return message.results.map(({ id, text }) => ({ role: "tool", tool_call_id: id, content: text }));
  if (message.role === "user") {
    const images = message.images.map((url) => ({ type: "image_url", image_url: { url } }));
    return [{ role: "user", content: images.length ? [...images, { type: "text", text: message.text }] : message.text }];
  }
  const calls = message.calls.map(({ id, name, text }) => ({ id, type: "function", function: { name, arguments: text } }));
  const extras = { ...(message.thinking && { reasoning_content: message.thinking }), ...(calls.length && { tool_calls: calls }) };
  return message.text || calls.length ? [{ role: "assistant", content: message.text, ...extras }] : [];
}

// The JSON that asks for `answer` after the messages of `history`.
export function requestBody(history, answer, settings, extras = {}) {
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  const spoken = history.filter((message, index) => !isLeftOut(message, history[index + 1])).flatMap(asSent);
  const biases = answer.biases.length && { logit_bias: Object.fromEntries(answer.biases.map(({ id, bias }) => [id, bias])) };
  const fields = { model: answer.model, messages: [...system, ...spoken], ...settings.options, ...biases, ...extras };
  return `${JSON.stringify(fields).slice(0, -1)},"seed":${answer.seed}}`; // its digits as they were typed
}

export function curlCommand(body) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = hasKey() ? ' -H "Authorization: Bearer ${TOKENLOOM_API_KEY:?set it to your key}"' : "";
  const start = `curl ${quote(new URL(ROUTE, location.href).href)} -H 'Content-Type: application/json'${key}`;
  return body.length < LONGEST_ARGUMENT / 4 ? `${start} -d ${quote(body)}` : `${start} --data-binary @- <<'END'\n${body}\nEND`;
}

function take(answer, chunk) {
  const [choice] = chunk.choices;
  answer.progress = chunk.prompt_progress ?? answer.progress;
  answer.timings = chunk.timings ?? answer.timings;
  if (!choice) return;
  answer.text += choice.delta.content ?? "";
  answer.thinking += choice.delta.reasoning_content ?? "";
  for (const { index, id, function: piece } of choice.delta.tool_calls ?? []) {
    answer.calls[index] ??= { id, name: piece.name, text: "" };
    answer.calls[index].text += piece.arguments;
  }
  for (const { id, token, bytes, logprob, forced, top_logprobs: top } of choice.logprobs?.content ?? []) {
    const others = top.map(({ id, token, logprob }) => ({ id, token, logprob }));
    answer.tokens.push({ id, token, bytes, logprob, forced, isThought: "reasoning_content" in choice.delta, top: others });
  }
  answer.ending = choice.finish_reason ?? answer.ending;
}

// Fills `answer` in, and calls `onChange` with each piece. It never throws: the answer gets an `ending` or an `error`.
export async function stream(history, answer, settings, signal, onChange) {
  try {
    const response = await request(ROUTE, { method: "POST", body: requestBody(history, answer, settings, FOR_THIS_PAGE), signal });
    answer.ignored = decodeURIComponent(response.headers.get("X-Ignored-Fields") ?? "");
    for await (const chunk of chunks(response)) {
      take(answer, chunk);
      onChange();
    }
    if (answer.ending === "length" && answer.timings.predicted_n !== settings.options.max_tokens) answer.ending = "no room";
  } catch (error) {
    if (signal.aborted) answer.ending = "stopped";
    else answer.error = { message: inOurWords(error.message), isUnreachable: error instanceof Unreachable };
  }
}
