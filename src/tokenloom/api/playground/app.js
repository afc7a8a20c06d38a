// The chats, and what each action does to the one that is open.
import { blankAnswer, curlCommand, isLeftOut, requestBody, stream } from "./answering.js";
import { Chat } from "./chat.js";
import { clearDraft, draft, focusComposer, isEmpty, openDraft, setUpComposer, showBusy } from "./composer.js";
import { $, button, copy, element, iconButton, setChildren, toast } from "./dom.js";
import { viewOf } from "./messages.js";
import { listModelsSoon, server, watch } from "./monitor.js";
import { closeDrawer, showPanel } from "./panels.js";
import { hasKey } from "./server.js";
import { readSettings, wrongField } from "./settings.js";
import { readChats, recall, remember } from "./storage.js";
import { closeCard } from "./tokens.js";

const SAVE_MILLISECONDS = 500; // while an answer grows
const NEAR_THE_END = 40; // pixels
const chats = new Map();
const views = new WeakMap();
let chat = new Chat();
let frame = 0;

const randomSeed = () => String(Math.floor(Math.random() * 1e9));
const draftIdOf = (each) => (chats.has(each.id) ? each.id : "new");

function render() {
  const scroller = $("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
  const focused = $("log").contains(document.activeElement) ? [...$("log").children].findIndex((each) => each.contains(document.activeElement)) : -1;
  const path = chat.path();
  const nodes = path.map((message, index) => {
    if (!views.has(message)) views.set(message, viewOf(message, actions));
    const next = path[index + 1];
    const isRunning = chat.running?.answer === message;
    views.get(message).update({ siblings: chat.childrenOf(message.parent), next, isRunning, isLeftOut: isLeftOut(message, next) });
    return views.get(message).node;
  });
  setChildren($("log"), nodes);
  // If what had the focus is gone, the message that has taken its place gets it.
  if (focused >= 0 && document.activeElement === document.body) (nodes[focused] ?? nodes.at(-1) ?? $("message")).focus({ preventScroll: true });
  $("welcome").hidden = path.length > 0;
  $("log").ariaBusy = String(Boolean(chat.running));
  showBusy(Boolean(chat.running));
  if (follows) scrollToEnd();
}

function renderSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(render);
}

function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function renderList() {
  const item = (each) => {
    const opener = button("quiet", each.record.title, () => openChat(each), { ariaCurrent: each === chat ? "page" : null });
    return element("li", {}, opener, iconButton("trash", `Delete the chat ${each.record.title}`, () => deleteChat(each)));
  };
  $("chat-list").replaceChildren(...[...chats.values()].sort((a, b) => b.record.updated - a.record.updated).map(item));
  // A tab goes back to its own chat, and a new tab to the one that was open last.
  for (const area of ["sessionStorage", "localStorage"]) remember("open", draftIdOf(chat), area);
}

async function openChat(chosen) {
  await chosen.load();
  chat = chosen;
  closeCard();
  closeDrawer();
  openDraft(draftIdOf(chat));
  renderList();
  render();
  scrollToEnd();
  focusComposer();
}

async function deleteChat(doomed) {
  doomed.running?.controller.abort();
  await doomed.load();
  chats.delete(doomed.id);
  await doomed.erase();
  if (doomed === chat) await openChat(new Chat());
  renderList();
  $("new-chat").focus();
  toast("The chat is deleted.", () => {
    chats.set(doomed.id, doomed);
    doomed.save(...doomed.messages.values());
    openChat(doomed);
  });
}

// The settings, or null after showing what is wrong with them.
function checkedSettings() {
  const wrong = wrongField();
  if (!wrong) return readSettings();
  showPanel("settings", true);
  wrong.focus();
  return null;
}

// Bans and boosts hold for the rest of their branch, as long as the model, and so the tokens' ids, stay the same.
function answerAfter(history, settings, like = {}) {
  const model = like.model ?? $("model").value;
  const latest = history.findLast(({ role }) => role === "assistant");
  const biases = like.biases ?? (latest?.model === model ? latest.biases : []);
  return { ...blankAnswer(model, settings.seed || like.seed || randomSeed(), biases), showsTokens: like.showsTokens };
}

// Adds an answer to `question`, beside any that it has, and resolves once the two are stored.
function answer(question, settings, like) {
  const owner = chat;
  owner.running?.controller.abort();
  const history = owner.upTo(question.id);
  const running = { answer: owner.add(question.id, answerAfter(history, settings, like)), controller: new AbortController() };
  const save = () => chats.has(owner.id) && owner.save(running.answer);
  const saver = setInterval(save, SAVE_MILLISECONDS);
  owner.running = running;
  chats.set(owner.id, owner);
  stream(history, running.answer, settings, running.controller.signal, renderSoon).then(() => {
    clearInterval(saver);
    if (owner.running === running) owner.running = null;
    if (running.answer.error?.isUnreachable) server.isReachable = false;
    save();
    listModelsSoon();
    render();
  });
  renderList();
  render();
  closeCard();
  return owner.save(question, running.answer);
}

// Resolves to whether the message was taken. With no storage it is still on the page.
async function ask(parent, fields) {
  const settings = checkedSettings();
  if (settings) await answer(chat.add(parent, fields), settings);
  return Boolean(settings);
}

function send() {
  const settings = !isEmpty() && checkedSettings();
  if (!settings) return;
  const question = chat.add(chat.path().at(-1)?.id ?? null, { role: "user", ...draft() });
  clearDraft(answer(question, settings), chat.id);
  scrollToEnd();
}

function answerAgain(earlier, like) {
  const settings = checkedSettings();
  if (!settings) return;
  const question = chat.messages.get(earlier.parent);
  // An attempt that got nothing is no branch worth keeping, unless the chat went on from it.
  const isWorthless = earlier.error && !earlier.tokens.length && !chat.childrenOf(earlier.id).length;
  if (isWorthless) chat.remove(earlier);
  answer(question, settings, { showsTokens: earlier.showsTokens, ...like });
}

const actions = {
  render,
  choose(message, side) {
    chat.choose(message);
    render();
    views.get(message).node.querySelector(`[name=${side}]:enabled`)?.focus();
  },
  showTokens(message, shows) {
    message.showsTokens = shows;
    chat.save(message);
    render();
  },
  retry(message) {
    const path = chat.path();
    const earlier = message.role === "assistant" ? message : path[path.indexOf(message) + 1];
    if (earlier?.role === "assistant") return answerAgain(earlier, earlier.model === $("model").value && { biases: earlier.biases });
    const settings = checkedSettings();
    if (settings) answer(message, settings);
  },
  // The seed stays, so that it is the change of bias alone that changes the answer.
  steer(message, { id, token }, bias) {
    const biases = [...message.biases.filter((each) => each.id !== id), ...(bias ? [{ id, token, bias }] : [])];
    answerAgain(message, { model: message.model, seed: message.seed, biases });
  },
  async edit(message, text, images) {
    if (message.role === "user") return ask(message.parent, { role: "user", text, images });
    const { model, seed, biases, thinking, calls } = message;
    await chat.save(chat.add(message.parent, { ...blankAnswer(model, seed, biases), text, thinking, calls, ending: "edited" }));
    return true;
  },
  sendResults: (message, results) => ask(message.id, { role: "tool", text: "", results }),
  remove(message) {
    if ([chat.running?.answer.id, chat.running?.answer.parent].includes(message.id)) chat.running.controller.abort();
    const undo = chat.remove(message);
    render();
    toast(message.role === "assistant" ? "The answer is deleted." : "The message and its answer are deleted.", () => (undo(), render()));
  },
};

// The request for the draft, if there is one; otherwise that of the last answer.
function copyAsCurl() {
  const settings = checkedSettings();
  if (!settings) return;
  const path = chat.path();
  const last = isEmpty() && path.at(-1)?.role === "assistant" ? path.pop() : undefined;
  if (!isEmpty() || !path.length) path.push({ role: "user", images: draft().images, text: draft().text || "Hello!" });
  const command = curlCommand(requestBody(path, answerAfter(path, settings, last), settings));
  copy(command, hasKey() ? "It takes your key from $TOKENLOOM_API_KEY, so export that first." : "");
}

// Another tab may have added chats.
async function readList() {
  for (const record of await readChats()) if (!chats.has(record.id)) chats.set(record.id, new Chat(record));
}

setUpComposer(send, () => chat.running?.controller.abort());
$("new-chat").onclick = () => openChat(new Chat());
$("curl").onclick = copyAsCurl;
document.addEventListener("visibilitychange", () => document.hidden || readList().then(renderList));
// Leaving cuts the stream, which is no fault of the server's.
addEventListener("beforeunload", () => chats.forEach((each) => each.running?.controller.abort()));
watch(render);
await readList();
await openChat(chats.get(recall("open", null, "sessionStorage") ?? recall("open")) ?? chat);
