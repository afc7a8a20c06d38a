// Watches the server: whether it is there, which models it has, and the last minute of its metrics.
import { $, button } from "./dom.js";
import { KeyNeeded, Unreachable, askForKey, reach, request } from "./server.js";
import { recall, remember } from "./storage.js";

const POINTS = 60;
const SAMPLES_FOR_A_LISTING = 15;
const TIMEOUT_MILLISECONDS = 8000;
const HEALTH = { loading: "The server is loading its model.", stalled: "The server is stalled.", failed: "The server's model has failed." };
const series = { rate: [], queue: [], cache: [] };
let before = null;
let untilListing = 0;
let cards = [];

export const server = { isReachable: true };
export const isLoaded = (model) => cards.some((card) => card.id === model && card.state === "ready");
export const listModelsSoon = () => (untilListing = 0);

function total(text, name) {
  const lines = text.matchAll(new RegExp(`^\\w+:${name}\\{.*\\} (\\S+)$`, "gm"));
  return [...lines].reduce((sum, match) => sum + Number(match[1]), 0);
}

function plot(name, value, label, floor) {
  const values = (series[name] = value === null ? [] : [...series[name], value].slice(-POINTS - 1));
  const top = Math.max(floor, ...values);
  const start = POINTS + 1 - values.length;
  const points = values.map((each, index) => `L${start + index},${20 - (19 * each) / top}`);
  document.querySelector(`#${name} path`).setAttribute("d", `M${start},21${points.join("")}V21`);
  document.querySelector(`#${name} b`).textContent = label;
}

function plotMetrics(text) {
  const now = { tokens: total(text, "generation_tokens_total"), time: performance.now() };
  const rate = before ? Math.max((1000 * (now.tokens - before.tokens)) / (now.time - before.time), 0) : 0;
  const [running, waiting] = ["running", "waiting"].map((state) => total(text, `num_requests_${state}`));
  const cache = 100 * total(text, "kv_cache_usage_perc");
  before = now;
  plot("rate", rate, rate.toFixed(0), 10);
  plot("queue", running + waiting, `${running} + ${waiting}`, 2);
  plot("cache", cache, `${cache.toFixed(1)}%`, 0.1);
}

function clearPlots() {
  for (const name in series) plot(name, null, "–", 1);
  before = null;
}

function showModels(listed) {
  cards = listed.filter(({ task }) => task === "generate");
  const names = cards.map(({ id }) => id);
  const select = $("model");
  if (names.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
  const wanted = [select.value, recall("model"), ...names.filter(isLoaded), names[0]];
  const short = (name) => name.split("/").at(-1); // a phone has no room for the owner
  const label = (name) => (names.filter((other) => short(other) === short(name)).length > 1 ? name : short(name));
  select.replaceChildren(...names.map((name) => new Option(label(name), name)));
  select.value = wanted.find((name) => names.includes(name)) ?? "";
}

function announce(text, action = null) {
  if ($("banner").firstChild?.textContent === text) return;
  $("banner").replaceChildren(...[text, action].filter(Boolean));
  $("banner").hidden = !text;
}

async function sample() {
  const soon = () => ({ signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  // A proxy may well pass on neither /health nor /metrics, and chats work without them.
  const response = await reach("health", soon());
  const health = (await response.json().catch(() => null)) ?? {};
  if (!health.status && response.status >= 500) throw new Unreachable();
  if (health.status === "loading") return HEALTH.loading;
  if (untilListing-- <= 0) {
    showModels((await (await request("v1/models")).json()).data);
    untilListing = cards.length ? SAMPLES_FOR_A_LISTING : 1;
  }
  const metrics = await reach("metrics", soon());
  if (metrics.ok) plotMetrics(await metrics.text());
  else clearPlots();
  return HEALTH[health.status] ?? (cards.length ? "" : "The server has no model that chats. “tokenloom pull” gets one.");
}

// `onChange` is called when the server goes or comes back.
export async function watch(onChange) {
  const wasReachable = server.isReachable;
  if (!document.hidden) {
    try {
      announce(await sample());
      server.isReachable = true;
    } catch (error) {
      server.isReachable = !(error instanceof Unreachable);
      if (error instanceof KeyNeeded) announce(error.message, button("quiet", "Enter it", askForKey));
      else announce(server.isReachable ? error.message : "Cannot reach the server. Trying again…");
      clearPlots();
      listModelsSoon();
    }
  }
  if (server.isReachable !== wasReachable) onChange();
  setTimeout(watch, 1000, onChange);
}

$("model").onchange = () => remember("model", $("model").value);
