// The last minute of the server's metrics.
import { request } from "./server.js";

const POINTS = 60;
const series = { rate: [], queue: [], cache: [] };
let before = null;

function total(text, name) {
  const lines = text.matchAll(new RegExp(`^\\w+:${name}\\{.*\\} (\\S+)$`, "gm"));
  return [...lines].reduce((sum, match) => sum + Number(match[1]), 0);
}

function plot(name, value, label, floor) {
  const values = (series[name] = [...series[name], value].slice(-POINTS - 1));
  const top = Math.max(floor, ...values);
  const start = POINTS + 1 - values.length;
  const points = values.map((each, index) => `L${start + index},${20 - (19 * each) / top}`);
  document.querySelector(`#${name} path`).setAttribute("d", `M${start},21${points.join("")}V21`);
  document.querySelector(`#${name} b`).textContent = label;
}

async function sample() {
  const text = await (await request("metrics")).text();
  const now = { tokens: total(text, "generation_tokens_total"), time: performance.now() };
  const rate = before ? Math.max((1000 * (now.tokens - before.tokens)) / (now.time - before.time), 0) : 0;
  const [running, waiting] = ["running", "waiting"].map((state) => total(text, `num_requests_${state}`));
  const cache = 100 * total(text, "kv_cache_usage_perc");
  before = now;
  plot("rate", rate, rate.toFixed(0), 10);
  plot("queue", running + waiting, `${running} + ${waiting}`, 2);
  plot("cache", cache, `${cache.toFixed(2)}%`, 0.1);
}

export async function watch() {
  if (!document.hidden) await sample().catch(() => (document.querySelector("#rate b").textContent = "offline"));
  setTimeout(watch, 1000);
}
