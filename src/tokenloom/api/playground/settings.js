// The settings' form: it is kept as it was typed, checked, and turned into a request's fields.
import { $, element, toast } from "./dom.js";
import { onRemembered, recall, remember } from "./storage.js";

const pretty = (value) => JSON.stringify(value, null, 2);
const CITY = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const DEFAULTS = {
  temperature: "0.7",
  guided_json: pretty({ properties: { name: { type: "string" }, age: { type: "integer" } }, required: ["name", "age"] }),
  guided_regex: "(Yes|No), because [a-z ]{10,80}\\.",
  guided_grammar: 'root ::= "yes" | "no"',
  tools: pretty([{ type: "function", function: { name: "get_weather", description: "The weather in a city", parameters: CITY } }]),
};
// The least, the most, and whether it is whole.
const NUMBERS = {
  temperature: [0, 100],
  max_tokens: [1, 1e9, true],
  top_p: [0, 1],
  top_k: [0, 1e9, true],
  min_p: [0, 1],
  repetition_penalty: [0.01, 100],
};
const CONSTRAINTS = ["guided_json", "guided_regex", "guided_grammar"];
const form = $("options");
const fields = form.elements;
const named = [...fields].filter(({ name }) => name);

const valueOf = (field) => (field.type === "checkbox" ? field.checked : field.value);
const labelOf = (name) => fields[name].closest("label").firstChild.textContent.trim();
const asNumber = (text) => (/^(\d+[.,]?\d*|[.,]\d+)(e-?\d+)?$/i.test(text) ? Number(text.replace(",", ".")) : NaN);

function problemWith(name) {
  const text = fields[name].value.trim();
  if (fields[name].closest("label").hidden) return "";
  if (name in NUMBERS) {
    const [least, most, isWhole] = NUMBERS[name];
    const number = isWhole && !/^\d*$/.test(text) ? NaN : asNumber(text);
    const range = most < 1e9 ? `from ${least} to ${most}` : `of at least ${least}`;
    return !text || (number >= least && number <= most) ? "" : `must be a ${isWhole ? "whole " : ""}number ${range}`;
  }
  if (name === "seed") return /^\d{0,19}$/.test(text) ? "" : "must be a whole number of up to 19 digits";
  if (!CONSTRAINTS.includes(name) && name !== "tools") return "";
  if (!text) return name === "tools" ? "must have at least one tool" : "is empty; write one, or set Constraint to None";
  if (name !== "guided_json" && name !== "tools") return "";
  try {
    return name === "tools" && !JSON.parse(text)?.length ? "must be a list of at least one tool" : (JSON.parse(text), "");
  } catch (error) {
    return `is not valid JSON: ${error.message}`;
  }
}

function show() {
  for (const name of CONSTRAINTS) fields[name].closest("label").hidden = fields.constraint.value !== name;
  fields.tools.closest("label").hidden = !fields.uses_tools.checked;
  for (const field of named) {
    const problem = problemWith(field.name);
    field.ariaInvalid = String(Boolean(problem));
    field.closest("label").querySelector(".problem")?.remove();
    if (problem) field.after(element("span.problem", {}, `${labelOf(field.name)} ${problem}.`));
  }
  // The panel may be shut, and a setting that shapes every answer must not act unseen.
  const inForce = [
    fields.system.value.trim() && "System message",
    fields.constraint.value && labelOf(fields.constraint.value),
    fields.uses_tools.checked && "Tools",
  ].filter(Boolean);
  Object.assign($("in-force"), { textContent: inForce.join(" · "), hidden: !inForce.length });
}

function load() {
  const stored = { ...DEFAULTS, ...recall("settings", {}) };
  for (const field of named) {
    if (field.type === "checkbox") field.checked = Boolean(stored[field.name]);
    else field.value = stored[field.name] ?? "";
  }
  show();
}

// The first field that is wrong, if any.
export const wrongField = () => named.find((field) => problemWith(field.name));

// The seed stays text, since a number of JavaScript's is rounded past 2^53.
export function readSettings() {
  const options = {};
  for (const name in NUMBERS) if (fields[name].value.trim()) options[name] = asNumber(fields[name].value.trim());
  if (fields.thinking.value) options.enable_thinking = fields.thinking.value === "on";
  if (fields.constraint.value) options[fields.constraint.value] = fields[fields.constraint.value].value;
  if (fields.uses_tools.checked) options.tools = JSON.parse(fields.tools.value);
  return { options, system: fields.system.value.trim(), seed: fields.seed.value.trim().replace(/^0+(?=\d)/, "") };
}

// A message of the server's, with its fields named as this page names them.
export function inOurWords(message) {
  const names = new RegExp(`\\b(${[...CONSTRAINTS, "max_tokens", "top_p", "top_k", "min_p", "repetition_penalty"].join("|")})\\b`, "g");
  const text = message.replace(names, labelOf).replace(/^messages\[\d+\][\w.[\]]*:\s*/, "");
  return text.charAt(0).toUpperCase() + text.slice(1);
}

form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => {
  remember("settings", { ...recall("settings", {}), [target.name]: valueOf(target) });
  show();
};
$("reset").onclick = () => {
  const before = recall("settings");
  const set = (settings) => (remember("settings", settings), load());
  set(null);
  toast("The settings are reset.", () => set(before));
};
onRemembered((name) => name === "settings" && load());
addEventListener("pageshow", load); // after Back, a browser may have filled the form in by itself
load();
