// The chats, and what each action does to the one that is open.
import { blankAnswer, curlCommand, isLeftOut, requestBody, stream } from "./answering.js";
import { Chat, onChangeElsewhere } from "./chat.js";
import { clearDraft, discardDraft, draft, draftText, focusComposer, isEmpty, openDraft, setUpComposer, showBusy } from "./composer.js";
import { $, button, copy, element, iconButton, setChildren, toast } from "./dom.js";
import { viewOf } from "./messages.js";
import { listModelsSoon, server, watch } from "./monitor.js";
import { closeDrawer, showPanel } from "./panels.js";
import { scrollToEnd } from "./scrolling.js";
import { hasKey } from "./server.js";
import { readSettings, wrongField } from "./settings.js";
import { readChats, recall, remember } from "./storage.js";
import { closeCard } from "./tokens.js";

const SAVE_MILLISECONDS = 500; // while an answer grows
const chats = new Map();
const views = new WeakMap();
let chat = new Chat();
let frame = 0;
let listState = "";

const randomSeed = () => String(Math.floor(Math.random() * 1e9));
const titleOf = (each) => each.record.title || draftText(each.id).trim().slice(0, 80) || "New chat";

function placeOf(message, next) {
  const isRunning = chat.running?.answer === message;
  return { siblings: chat.childrenOf(message.parent), next, isRunning, isLeftOut: isLeftOut(message, next) };
}

function render() {
  const focused = [...$("log").children].findIndex((each) => each.contains(document.activeElement));
  const path = chat.path();
  const nodes = path.map((message, index) => {
    if (!views.has(message)) views.set(message, viewOf(message, actions));
    views.get(message).update(placeOf(message, path[index + 1]));
    return views.get(message).node;
  });
  setChildren($("log"), nodes);
  const hasLostFocus = focused >= 0 && document.activeElement === document.body;
  if (hasLostFocus) (nodes[focused] ?? nodes.at(-1) ?? $("message")).focus({ preventScroll: true });
  $("welcome").hidden = path.length > 0;
  $("log").ariaBusy = String(Boolean(chat.running));
  showBusy(Boolean(chat.running));
}

// Once a frame at most, and only the answer that grows.
function renderAnswer() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => chat.running && views.get(chat.running.answer)?.update(placeOf(chat.running.answer)));
}

function renderList() {
  const item = (each) => {
    const opener = button("quiet", titleOf(each), () => openChat(each), { ariaCurrent: each === chat ? "page" : null });
    const bin = iconButton("trash", `Delete the chat ${titleOf(each)}`, () => deleteChat(each));
    return element("li", {}, each.running && element("span.pulse", { title: "Answering" }), opener, bin);
  };
  const listed = [...chats.values()].sort((a, b) => b.record.updated - a.record.updated);
  const state = JSON.stringify([chat.id, listed.map((each) => [each.id, titleOf(each), Boolean(each.running)])]);
  if (state !== listState) $("chat-list").replaceChildren(...listed.map(item));
  listState = state;
  document.title = chat.record.title ? `${chat.record.title} · Tokenloom` : "Tokenloom";
}

async function openChat(chosen) {
  await chosen.load();
  chat = chosen;
  // A tab goes back to its own chat, and a new tab to the one that was opened last.
  for (const area of ["sessionStorage", "localStorage"]) remember("open", chat.id, area);
  closeCard();
  closeDrawer();
  openDraft(chat.id);
  renderList();
  render();
  scrollToEnd();
  focusComposer();
}

// A new chat is listed from its first key on, so that its draft can be found again, and for no longer than it has one.
function onDraftChange() {
  if (chat.messages.size) return;
  if (isEmpty() && chats.delete(chat.id)) chat.erase();
  if (!isEmpty() && !chats.has(chat.id)) (chats.set(chat.id, chat), chat.save());
  renderList();
}

async function deleteChat(doomed) {
  doomed.running?.controller.abort();
  await doomed.load();
  chats.delete(doomed.id);
  const [restoreDraft] = await Promise.all([discardDraft(doomed.id), doomed.erase()]);
  if (doomed === chat) await openChat(new Chat());
  renderList();
  $("new-chat").focus();
  toast("The chat is deleted.", async () => {
    chats.set(doomed.id, doomed);
    await Promise.all([restoreDraft(), doomed.save(...doomed.messages.values())]);
    openChat(doomed);
  });
}

async function takeChange(change) {
  const { id } = change.record;
  const changed = id === chat.id ? chat : (chats.get(id) ?? new Chat(change.record));
  if (change.isErased) {
    changed.running?.controller.abort();
    changed.messages.clear();
    chats.delete(id);
  } else {
    chats.set(id, changed);
    await changed.load();
    changed.take(change);
  }
  changed.record = change.isErased ? { ...change.record, title: "" } : change.record;
  renderList();
  if (changed === chat) render();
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
  const save = () => chats.has(owner.id) && owner.messages.get(running.answer.id) === running.answer && owner.save(running.answer);
  const saver = setInterval(save, SAVE_MILLISECONDS);
  owner.running = running;
  chats.set(owner.id, owner);
  stream(history, running.answer, settings, running.controller.signal, renderAnswer).then(() => {
    clearInterval(saver);
    if (owner.running === running) owner.running = null;
    if (running.answer.error?.isUnreachable) server.isReachable = false;
    save();
    listModelsSoon();
    renderList();
    render();
  });
  const saving = owner.save(question, running.answer);
  renderList();
  render();
  closeCard();
  scrollToEnd();
  return saving;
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
  clearDraft(answer(question, settings));
}

function answerAgain(earlier, like) {
  const settings = checkedSettings();
  if (!settings) return;
  const question = chat.messages.get(earlier.parent);
  // An attempt that got nothing is no branch worth keeping, unless the chat went on from it.
  const isWorthless = (earlier.error || earlier.ending === "deleted") && !earlier.tokens.length && !chat.childrenOf(earlier.id).length;
  answer(question, settings, { showsTokens: earlier.showsTokens, ...like });
  if (isWorthless) (chat.remove(earlier), render());
}

const actions = {
  render,
  choose(message, side) {
    chat.choose(message);
    render();
    views.get(message).node.querySelector(`[name=${side}]:enabled`)?.focus();
  },
  showTokens(message, shows) {
    chat.amend(message, { showsTokens: shows });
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
    const { count, undo } = chat.remove(message);
    const { answer, controller } = chat.running ?? {};
    if (answer && chat.messages.get(answer.id) !== answer) controller.abort();
    renderList();
    render();
    toast(count > 1 ? `${count} messages are deleted.` : "The message is deleted.", () => (undo(), renderList(), render()));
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

setUpComposer(send, () => chat.running?.controller.abort(), onDraftChange);
$("new-chat").onclick = () => openChat(new Chat());
$("curl").onclick = copyAsCurl;
onChangeElsewhere(takeChange);
// Leaving cuts the stream, which is no fault of the server's.
addEventListener("beforeunload", () => chats.forEach((each) => each.running?.controller.abort()));
watch(render);
for (const record of await readChats()) if (!chats.has(record.id)) chats.set(record.id, new Chat(record));
const id = recall("open", null, "sessionStorage") ?? recall("open", chat.id);
await openChat(chats.get(id) ?? new Chat({ id }));
