// An answer as shaded tokens, and the card of a token's alternatives. Model output only ever becomes textContent.
const card = document.getElementById("card");
const entries = new WeakMap();
let shown = null;
let hiding = 0;

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
const percent = (logprob) => (logprob < Math.log(0.001) ? "<0.1%" : `${(100 * Math.exp(logprob)).toFixed(1)}%`);

export class AnswerView {
  node = element("p", "assistant");
  #decoder = new TextDecoder();

  // `steer(entry, bias)` is called when the user bans or boosts a token.
  constructor(steer) {
    const open = (event) => entries.has(event.target) && show(event.target, steer);
    for (const name of ["mouseover", "focusin", "click"]) this.node.addEventListener(name, open);
    this.node.addEventListener("mouseout", hideSoon);
    this.node.addEventListener("keydown", navigate);
  }

  add(entry) {
    const text = this.#decoder.decode(new Uint8Array(entry.bytes), { stream: true });
    const token = element("span", entry.forced ? "token forced" : "token", text);
    token.style.setProperty("--surprise", (0.6 * (1 - Math.exp(entry.logprob))).toFixed(2));
    token.tabIndex = this.node.firstChild ? -1 : 0;
    token.role = "button";
    entries.set(token, entry);
    this.node.append(token);
  }
}

function navigate(event) {
  const step = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
  const next = step && event.target[step];
  if (next) {
    [event.target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  } else if (event.key === "Enter" || event.key === " ") {
    event.target.click();
    card.querySelector("button")?.focus();
  } else return;
  event.preventDefault();
}

function row(candidate, drawn, steer) {
  const line = element("div", candidate.id === drawn.id ? "row drawn" : "row");
  const name = element("code", "", visible(candidate.token));
  name.style.setProperty("--share", `${100 * Math.exp(candidate.logprob)}%`);
  line.append(name, element("span", "", percent(candidate.logprob)));
  for (const [label, bias] of drawn.forced ? [] : [["Ban", -100], ["Boost", 5]]) {
    const button = element("button", "", label);
    button.ariaLabel = `${label} ${candidate.token}`;
    button.onclick = () => (hide(), steer(candidate, bias));
    line.append(button);
  }
  return line;
}

function show(token, steer) {
  hide();
  const entry = entries.get(token);
  const listed = entry.top_logprobs.some((other) => other.id === entry.id) ? [] : [entry];
  const note = entry.forced ? "Forced by the grammar. The model expected:" : "Ban or boost a token, and run again.";
  card.replaceChildren(element("p", "", note), ...[...entry.top_logprobs, ...listed].map((other) => row(other, entry, steer)));
  card.hidden = false;
  (shown = token).classList.add("chosen");
  const box = token.getBoundingClientRect();
  const fitsBelow = box.bottom + card.offsetHeight < innerHeight;
  card.style.top = `${Math.max(fitsBelow ? box.bottom : box.top - card.offsetHeight, 0)}px`;
  card.style.left = `${Math.max(Math.min(box.left - 12, innerWidth - card.offsetWidth - 8), 8)}px`;
}

export function hide() {
  clearTimeout(hiding);
  shown?.classList.remove("chosen");
  card.hidden = true;
}

function hideSoon() {
  clearTimeout(hiding);
  hiding = setTimeout(() => card.matches(":hover, :focus-within") || shown === document.activeElement || hide(), 250);
}

card.addEventListener("mouseleave", hideSoon);
document.addEventListener("focusout", hideSoon);
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || card.hidden) return;
  if (card.contains(document.activeElement)) shown.focus();
  hide();
});
