// The conversation and its settings.
import { watch } from "./graphs.js";
import { chunks, hasKey, request } from "./server.js";
import { AnswerView, element, hide, visible } from "./tokens.js";

const $ = (id) => document.getElementById(id);
const SAMPLES = {
  guided_json: JSON.stringify({ properties: { name: { type: "string" }, age: { type: "integer" } }, required: ["name", "age"] }),
  guided_regex: "(Yes|No), because [a-z ]{10,80}\\.",
  guided_grammar: 'root ::= "yes" | "no"',
};
const turns = []; // each has the user's text, a seed, the answer, and its nodes
const biases = new Map(); // by token id
let running = null;

function say(text, isError = false) {
  Object.assign($("status"), { textContent: text, className: isError ? "error" : "" });
}

function body(asked) {
  const messages = asked.flatMap((turn) => [{ role: "user", content: turn.text }, { role: "assistant", content: turn.answer }]);
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const fields = { model: $("model").value, messages: [...system, ...messages.slice(0, -1)], seed: asked.at(-1).seed };
  for (const [name, value] of new FormData($("settings"))) if (value !== "") fields[name] = Number(value);
  if ($("kind").value) fields[$("kind").value] = $("constraint").value;
  if (biases.size) fields.logit_bias = Object.fromEntries([...biases].map(([id, { bias }]) => [id, bias]));
  return fields;
}

function showBusy(controller) {
  running = controller;
  $("send").hidden = $("log").ariaBusy = Boolean(controller);
  $("stop").hidden = !controller;
}

// Answers a turn afresh, and drops those after it. Its seed stays, so only a change of settings changes the answer.
async function answer(turn) {
  running?.abort();
  for (const later of turns.splice(turns.indexOf(turn) + 1)) later.node.remove();
  const controller = new AbortController();
  const view = new AnswerView((token, bias) => steer(turn, token, bias));
  turn.node.replaceChildren(element("p", "user", turn.text), view.node);
  turn.answer = "";
  showBusy(controller);
  say("");
  const extras = { stream: true, stream_options: { include_usage: true }, logprobs: true, top_logprobs: 5 };
  const started = performance.now();
  let ending = "";
  try {
    const options = { method: "POST", body: JSON.stringify({ ...body(turns), ...extras }), signal: controller.signal };
    for await (const { choices: [choice], usage } of chunks(await request("v1/chat/completions", options))) {
      const follows = $("log").scrollHeight - $("log").scrollTop - $("log").clientHeight < 120;
      turn.answer += choice?.delta.content ?? "";
      choice?.logprobs?.content.forEach((entry) => view.add(entry));
      if (follows) $("log").scrollTop = $("log").scrollHeight;
      if (choice?.finish_reason === "length") ending = ", cut at max tokens";
      if (usage) say(`${usage.completion_tokens} tokens in ${((performance.now() - started) / 1000).toFixed(1)} s${ending}`);
    }
  } catch (error) {
    if (running === controller) say(controller.signal.aborted ? "Stopped." : error.message, !controller.signal.aborted);
  }
  if (running === controller) showBusy(null);
}

function steer(turn, token, bias) {
  const earlier = biases.get(token.id)?.bias ?? 0;
  biases.set(token.id, { text: token.token, bias: bias > 0 && earlier > 0 ? earlier + bias : bias });
  showBiases();
  $("message").focus();
  answer(turn);
}

function showBiases() {
  $("biases").replaceChildren(...[...biases].map(([id, { text, bias }]) => {
    const item = element("li", "");
    const button = item.appendChild(element("button", "", `${visible(text)} ${bias < 0 ? "banned" : `+${bias}`} ✕`));
    Object.assign(button, { type: "button", title: "Remove", onclick: () => (biases.delete(id), showBiases()) });
    return item;
  }));
}

const newTurn = (text) => ({ text, answer: "", seed: Math.floor(Math.random() * 1e6), node: element("div", "") });

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !$("message").value.trim()) return;
  const turn = newTurn($("message").value);
  turns.push(turn);
  $("message").value = "";
  $("hint").hidden = true;
  $("log").append(turn.node);
  answer(turn);
  $("log").scrollTop = $("log").scrollHeight;
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => (running?.abort(), $("message").focus());
$("clear").onclick = () => {
  running?.abort();
  showBusy(null);
  for (const turn of turns.splice(0)) turn.node.remove();
  biases.clear();
  showBiases();
  hide();
  say("");
  $("hint").hidden = false;
};
$("settings").onsubmit = (event) => event.preventDefault();
$("kind").onchange = () => {
  const box = $("constraint");
  box.hidden = !$("kind").value;
  if (!box.hidden && ["", ...Object.values(SAMPLES)].includes(box.value)) box.value = SAMPLES[$("kind").value];
};
$("curl").onclick = async () => {
  const asked = $("message").value || !turns.length ? [...turns, newTurn($("message").value || "Hello!")] : turns;
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = hasKey() ? ' -H "Authorization: Bearer $TOKENLOOM_API_KEY"' : "";
  const url = new URL("v1/chat/completions", location.href).href;
  const command = `curl ${quote(url)} -H 'Content-Type: application/json'${key} -d ${quote(JSON.stringify(body(asked)))}`;
  try {
    await navigator.clipboard.writeText(command);
    say("Copied.");
  } catch {
    say(command); // browsers keep the clipboard from pages that are on plain HTTP and not on loopback
  }
};

try {
  const { data } = await (await request("v1/models")).json();
  $("model").append(...data.filter(({ task }) => task === "generate").map(({ id }) => new Option(id)));
  $("message").focus();
  watch();
} catch (error) {
  say(error.message, true);
}
