// Requests to the server, with the key if it wants one.
const dialog = document.getElementById("login");
let key = sessionStorage.getItem("key") ?? "";
let asking = null;

export const hasKey = () => key !== "";

function askForKey() {
  asking ??= new Promise((resolve) => {
    const input = document.getElementById("key");
    document.getElementById("refused").hidden = !hasKey();
    input.value = "";
    dialog.addEventListener("close", () => {
      key = input.value.replace(/[^!-~]/g, "");
      sessionStorage.setItem("key", key);
      asking = null;
      resolve();
    }, { once: true });
    dialog.showModal();
  });
  return asking;
}

export async function request(path, options = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json", ...(hasKey() && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error((await response.json()).error.message);
    await askForKey();
  }
}

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
