// Requests to the server, with the key if it wants one.
import { $ } from "./dom.js";
import { recall, remember } from "./storage.js";

let key = recall("key", null, "sessionStorage") ?? recall("key", "");
let asking = null;
let isDeclined = false;

// Neither the server nor a proxy in front of it has given an answer of the server's own.
export class Unreachable extends Error {}
export class KeyNeeded extends Error {}

export const hasKey = () => key !== "";

function complain(text) {
  Object.assign($("refused"), { textContent: text, hidden: !text });
}

// It resolves to whether a key was given.
export function askForKey() {
  asking ??= new Promise((resolve) => {
    complain(hasKey() ? "That key was not accepted." : "");
    $("key").value = "";
    $("login").returnValue = "";
    $("login").onclose = () => {
      asking = null;
      isDeclined = !$("login").returnValue;
      resolve(!isDeclined);
    };
    $("login").showModal();
  });
  return asking;
}

$("login").querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  const typed = $("key").value.trim();
  if (!/^[!-~]+$/.test(typed)) return complain("A key has only ASCII letters, digits and punctuation, and no spaces.");
  key = typed;
  remember("key", key, "sessionStorage");
  remember("key", $("remember").checked ? key : null);
  $("forget").hidden = false;
  $("login").close("given");
};
$("forget").hidden = !hasKey();
$("forget").onclick = () => {
  key = "";
  for (const area of ["sessionStorage", "localStorage"]) remember("key", null, area);
  $("forget").hidden = true;
};

export async function reach(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(hasKey() && { Authorization: `Bearer ${key}` }) };
  try {
    return await fetch(path, { cache: "no-store", ...options, headers });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Unreachable("Cannot reach the server.");
  }
}

// Once the user has declined to give a key, only something that they do themselves asks again.
export async function request(path, options = {}) {
  for (;;) {
    const sent = key;
    if (isDeclined && options.method !== "POST") throw new KeyNeeded("This server needs a key.");
    const response = await reach(path, options);
    if (response.ok) return response;
    if (response.status !== 401) throw await failureOf(response);
    if (sent === key && !(await askForKey())) throw new KeyNeeded("This server needs a key.");
  }
}

async function failureOf(response) {
  const message = (await response.json().catch(() => null))?.error?.message;
  if (message) return new Error(message);
  if (response.status >= 500) return new Unreachable(`Cannot reach the server: a proxy answered ${response.status}.`);
  return new Error(`A proxy has refused the request, with status ${response.status}.`);
}

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = new Unreachable("The connection to the server was lost.");
  const read = () => reader.read().catch((error) => Promise.reject(error.name === "AbortError" ? error : lost));
  let rest = "";
  for (let part = await read(); !part.done; part = await read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: [DONE]")) return;
      if (!line.startsWith("data: {")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw lost;
}
