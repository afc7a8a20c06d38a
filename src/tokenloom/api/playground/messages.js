// One message on the page. `actions` has what its buttons do.
import { hasFailed } from "./chat.js";
import { button, copy, element, icon, iconButton, setChildren, toast } from "./dom.js";
import { beginEdit, isBeingEdited, messageEditor, resultsEditor } from "./editors.js";
import { MarkdownView, codeBlock } from "./markdown.js";
import { isLoaded, server } from "./monitor.js";
import { thumbnails } from "./pictures.js";
import { TokenView, describeBias, visible } from "./tokens.js";

const count = (number) => number.toLocaleString("en");

function indented(json) {
  try {
    return /\d{16}/.test(json) ? json : JSON.stringify(JSON.parse(json), null, 2); // parsing would round such a number
  } catch {
    return json; // it is still being written
  }
}

class MessageView {
  #parts = new Map();

  constructor(message, actions) {
    this.message = message;
    this.actions = actions;
    this.node = element(`article.message.${message.role}`, { tabIndex: -1 });
  }

  // A part is made again only when its `state` has changed, so that it keeps its focus and its selection.
  part(name, state, make) {
    const key = JSON.stringify([state]);
    if (this.#parts.get(name)?.key !== key) this.#parts.set(name, { key, node: make() });
    return this.#parts.get(name).node;
  }

  // `place` has its siblings, the message after it, and whether it is being written or is left out of requests.
  update(place) {
    const { message, actions } = this;
    const close = () => (this.#parts.delete("editor"), actions.render());
    const editor = () => messageEditor(message, (text, images) => actions.edit(message, text, images), close);
    this.node.classList.toggle("editing", isBeingEdited(message));
    this.node.classList.toggle("left-out", place.isLeftOut);
    setChildren(this.node, isBeingEdited(message) ? [this.part("editor", 0, editor)] : this.parts(place).filter(Boolean));
  }

  branches({ siblings }) {
    const at = siblings.indexOf(this.message);
    const go = (side, label, other) =>
      iconButton(side, label, null, { name: side, disabled: !other, onclick: () => this.actions.choose(other, side) });
    const position = element("span", {}, `${at + 1}/${siblings.length}`);
    const arrows = [go("left", "Previous branch", siblings[at - 1]), position, go("right", "Next branch", siblings[at + 1])];
    return siblings.length > 1 && element("span.branches", {}, arrows);
  }

  tools(place, ...extra) {
    const { message, actions } = this;
    const edit = () => (beginEdit(message), actions.render(), this.node.querySelector("textarea")?.focus());
    return element(
      "div.tools",
      {},
      this.branches(place),
      extra,
      message.text && iconButton("copy", "Copy", () => copy(message.text)),
      !place.isRunning && (message.text || message.role === "user") && iconButton("edit", "Edit", edit),
      !place.isRunning && iconButton("retry", "Retry", () => actions.retry(message)),
      (message.ending !== "deleted" || place.siblings.length > 1) && iconButton("trash", "Delete", () => actions.remove(message)),
    );
  }
}

class QuestionView extends MessageView {
  parts(place) {
    const { message } = this;
    const said = () => element("div.bubble", { dir: "auto" }, element("div.pictures", {}, thumbnails(message.images)), message.text);
    const results = () => element("div.calls", {}, message.results.map(({ name, text }) => codeBlock(text, `Result of ${name}`)));
    return [
      this.part("said", 0, message.role === "user" ? said : results),
      this.part("tools", place.siblings.map(({ id }) => id), () => this.tools(place)),
    ];
  }
}

class AnswerView extends MessageView {
  #markdown = new MarkdownView();
  #thought = new MarkdownView();
  #thinking = element("details.thinking", {}, element("summary"), this.#thought.node);
  #tokens = new TokenView(this.message, (token, bias) => this.actions.steer(this.message, token, bias));
  #wasThinking = false;

  parts(place) {
    const { message, actions } = this;
    const isSilent = !message.text && !message.thinking && !message.calls.length;
    const wantsResults = message.ending === "tool_calls" && !place.next;
    const results = () => resultsEditor(message, (given) => actions.sendResults(message, given));
    const state = [place.siblings.map(({ id }) => id), place.isRunning, Boolean(message.text), message.tokens.length > 0];
    return [
      ...(message.showsTokens && message.tokens.length ? this.#asTokens() : this.#asProse(place)),
      place.isRunning && isSilent && this.part("waiting", message.progress, () => this.#waiting()),
      !place.isRunning && this.part("ending", [server.isReachable, Boolean(place.next), message.ending, message.error], () => this.#ending(place)),
      message.biases.length > 0 && this.part("biases", 0, () => this.#chips()),
      wantsResults && this.part("results", 0, results),
      this.#footer(this.part("tools", state, () => this.tools(place, this.#toggle()))),
    ];
  }

  #asTokens() {
    this.#tokens.update();
    return [this.#tokens.node];
  }

  #asProse(place) {
    const { text, thinking, calls } = this.message;
    const isThinking = Boolean(thinking) && !text && !calls.length;
    if (isThinking !== this.#wasThinking) this.#thinking.open = this.#wasThinking = isThinking;
    this.#thinking.firstChild.textContent = isThinking && place.isRunning ? "Thinking…" : "Thinking";
    this.#thought.update(thinking);
    this.#markdown.update(text);
    const called = () => element("div.calls", {}, calls.map((call) => codeBlock(indented(call.text), `Calls ${call.name}`)));
    return [thinking && this.#thinking, text && this.#markdown.node, calls.length > 0 && this.part("calls", calls, called)];
  }

  #waiting() {
    const { progress, model } = this.message;
    if (!progress || progress.processed === progress.total) {
      return element("p.waiting", {}, element("span.pulse"), progress || isLoaded(model) ? "" : "Loading the model…");
    }
    const label = `Reading the prompt: ${count(progress.processed)} of ${count(progress.total)} tokens`;
    return element("p.waiting", {}, element("progress", { value: progress.processed, max: progress.total }), label);
  }

  #ending(place) {
    const { error, ending, ignored } = this.message;
    if (error) {
      const isOver = error.isUnreachable && server.isReachable;
      const leftOut = hasFailed(this.message) && place.next && element("p.note", {}, "Later messages are sent without this one.");
      const text = element("p", {}, isOver ? `The server went away ${hasFailed(this.message) ? "before it answered" : "in mid-answer"}, and is back.` : error.message);
      const retry = button("", "Retry", () => this.actions.retry(this.message));
      return element(`div.failure.${isOver ? "over" : ""}`, { role: "alert" }, element("div", {}, text, leftOut), retry);
    }
    const notes = {
      length: "Cut at Max tokens.",
      "no room": "Cut at the end of the model's context, or at the server's limit.",
      stopped: "Stopped.",
      edited: "Edited.",
      deleted: "This answer is deleted.",
    };
    const said = [ending ? notes[ending] : "Interrupted, or still being written in another tab.", ignored && `Had no effect: ${ignored.replaceAll(",", ", ")}.`];
    return element("p.note", {}, said.filter(Boolean).join(" "));
  }

  #chips() {
    const chip = (token) => {
      const label = [element("code", {}, visible(token.token)), describeBias(token.bias), icon("close")];
      return button("chip", label, () => this.actions.steer(this.message, token, 0), { title: "Take this away, and answer again" });
    };
    return element("div.chips", {}, this.message.biases.map(chip));
  }

  #toggle() {
    const { message } = this;
    const toggle = button("quiet.toggle", "Tokens", null, { ariaPressed: String(Boolean(message.showsTokens)) });
    toggle.onclick = () => {
      toggle.ariaPressed = String(!message.showsTokens);
      this.actions.showTokens(message, !message.showsTokens);
    };
    return message.tokens.length > 0 && toggle;
  }

  #footer(tools) {
    const { timings, model, seed } = this.message;
    const stats = this.part("stats", 0, () => button("quiet.stats", "", () => toast(stats.title)));
    const rate = timings?.predicted_per_second ? ` · ${timings.predicted_per_second.toFixed(1)} tokens/s` : "";
    stats.textContent = timings ? `${count(timings.predicted_n)} tokens${rate}` : "";
    stats.title = timings ? `${model}, seed ${seed}. Prompt: ${count(timings.prompt_n)} tokens read, ${count(timings.cache_n)} cached.` : "";
    const footer = this.part("footer", 0, () => element("footer"));
    setChildren(footer, [tools, stats]);
    return footer;
  }
}

export const viewOf = (message, actions) => new (message.role === "assistant" ? AnswerView : QuestionView)(message, actions);
