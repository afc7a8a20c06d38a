// An answer as shaded tokens, and the card of one token's alternatives.
import { button, element, iconButton } from "./dom.js";

const BAN = -100;
const BOOST = 5;
// The pointer has to rest on a token before its card opens, and for longer while another's is open, since the way to
// that card's buttons leads over other tokens.
const REST_MILLISECONDS = { first: 120, another: 400 };
const card = element("div.card", { role: "dialog", ariaLabel: "Alternatives to this token" });
let shown = null; // the token whose card is open
let isPinned = false; // by a click or a key, so that the pointer no longer moves it
let timer = 0;

export const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\r", "␍").replaceAll("\t", "→");
export const describeBias = (bias) => (bias <= BAN ? "banned" : `+${bias}`);
const percent = (logprob) => (logprob < Math.log(0.001) ? "<0.1%" : `${(100 * Math.exp(logprob)).toFixed(1)}%`);

function later(action, milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(action, milliseconds);
}

export function closeCard() {
  clearTimeout(timer);
  shown?.classList.remove("chosen");
  shown = null;
  isPinned = false;
  card.remove();
}

function backToToken() {
  shown?.focus();
  closeCard();
}

function place() {
  const box = shown.getClientRects()[0];
  if (!box) return closeCard();
  const fitsBelow = box.bottom + card.offsetHeight < innerHeight;
  card.style.setProperty("--top", `${Math.max(fitsBelow ? box.bottom : box.top - card.offsetHeight, 0)}px`);
  card.style.setProperty("--left", `${Math.max(Math.min(box.left - 12, innerWidth - card.offsetWidth - 8), 8)}px`);
}

export class TokenView {
  #text = element("p.tokens", { role: "group", ariaLabel: "Tokens. The arrow keys move, and Tab reaches a token's card." });
  node = element("div", {}, this.#text, legend());
  #entries = new Map();
  #decoder = new TextDecoder();
  #answer;
  #steer;

  // `steer(token, bias)` is called with a token's new bias, which is 0 to take it away.
  constructor(answer, steer) {
    this.#answer = answer;
    this.#steer = steer;
    const text = this.#text;
    text.onpointermove = ({ target, buttons, pointerType }) => {
      if (isPinned || pointerType !== "mouse") return;
      if (buttons) return closeCard(); // text is being selected
      const rest = REST_MILLISECONDS[shown ? "another" : "first"];
      later(() => (this.#entries.has(target) ? this.#show(target, false) : closeCard()), rest);
    };
    text.onpointerleave = () => isPinned || later(closeCard, REST_MILLISECONDS.another);
    text.onclick = ({ target }) => this.#entries.has(target) && getSelection().isCollapsed && this.#show(target, true);
    text.addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && this.#show(target, true));
    text.onkeydown = (event) => this.#navigate(event);
  }

  update() {
    for (const entry of this.#answer.tokens.slice(this.#entries.size)) {
      const text = this.#decoder.decode(new Uint8Array(entry.bytes), { stream: true });
      const kinds = [entry.forced && "forced", entry.isThought && "thought", text.includes("\n") && "newline", !text && "partial"].filter(Boolean);
      const token = element(`span.token.${kinds.join(".")}`, { role: "button", tabIndex: this.#entries.size ? -1 : 0 }, text);
      token.style.setProperty("--surprise", (0.6 * (1 - Math.exp(entry.logprob))).toFixed(2));
      this.#entries.set(token, entry);
      this.#text.append(token);
    }
  }

  #navigate(event) {
    const { target, key } = event;
    const { firstChild, lastChild } = this.#text;
    const next = { ArrowLeft: target.previousSibling, ArrowRight: target.nextSibling, Home: firstChild, End: lastChild }[key];
    if (next) {
      next.focus();
    } else if (key === "Enter" || key === " ") {
      this.#show(target, true);
      card.querySelector("button").focus();
    } else {
      return;
    }
    event.preventDefault();
  }

  #show(token, pins) {
    if (!token.isConnected || (token === shown && !pins)) return;
    closeCard();
    const entry = this.#entries.get(token);
    const candidates = entry.top.some(({ id }) => id === entry.id) ? entry.top : [...entry.top, entry];
    const note = entry.forced ? "Forced by the constraint. The model expected:" : "Its odds, before any ban or boost:";
    const head = element("div.card-head", {}, element("p", {}, note));
    card.replaceChildren(head, ...candidates.map((each) => this.#row(each, entry)), iconButton("close", "Close", backToToken));
    this.#text.after(card); // so that Tab goes from the token into it
    [shown, isPinned] = [token, pins];
    token.classList.add("chosen");
    this.#text.querySelector('[tabindex="0"]').tabIndex = -1;
    token.tabIndex = 0;
    place();
    if (pins) token.scrollIntoView({ block: "nearest" }); // on a phone, from behind the card
  }

  #row(candidate, drawn) {
    const bias = this.#answer.biases.find(({ id }) => id === candidate.id)?.bias ?? 0;
    const name = element("code", {}, visible(candidate.token), bias && element("small", {}, describeBias(bias)));
    name.style.setProperty("--share", `${100 * Math.exp(candidate.logprob)}%`);
    const offers = [bias <= BAN ? ["Unban", 0] : ["Ban", BAN], ["Boost", Math.min(Math.max(bias, 0) + BOOST, 100)]];
    const buttons = (drawn.forced ? [] : offers).map(([label, wanted]) =>
      button("", label, () => this.#steer(candidate, wanted), { ariaLabel: `${label} ${visible(candidate.token)}` }),
    );
    const kinds = `${candidate.id === drawn.id ? "drawn" : ""}.${bias <= BAN ? "banned" : ""}`;
    return element(`div.row.${kinds}`, {}, name, element("span", {}, percent(candidate.logprob)), buttons);
  }
}

function legend() {
  const scale = element("span", {}, "Likely", element("span.ramp"), "Unlikely");
  const keys = element("span.keys", {}, "← → move, Tab enters the card, Esc shuts it");
  return element("p.legend", {}, scale, element("span", {}, "Pick a token to ban or boost it"), keys);
}

card.onpointerenter = () => clearTimeout(timer);
card.onpointerleave = () => isPinned || later(closeCard, REST_MILLISECONDS.another);
for (const name of ["pointerdown", "focusin"]) {
  document.addEventListener(name, ({ target }) => card.contains(target) || target === shown || closeCard(), true);
}
document.addEventListener("scroll", () => shown && place(), true);
document.addEventListener("keydown", ({ key }) => key === "Escape" && (card.contains(document.activeElement) ? backToToken() : closeCard()));
