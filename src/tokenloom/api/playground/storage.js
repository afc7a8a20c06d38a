// What outlives the page. Small things that change with each key are in localStorage, which is written at once.
// Chats are in IndexedDB, a record for each message, so that two tabs on one chat make branches and lose nothing.
import { toast } from "./dom.js";

const VERSION = 1;
const PREFIX = `tokenloom.v${VERSION}.`;
const STORES = ["chats", "messages", "attachments"];
const unsaved = new Map(); // what the browser would not keep, which then lasts as long as the page
let hasWarned = false;

function warn() {
  if (!hasWarned) toast("This browser's storage is full or switched off, so what is here may not survive a reload.");
  hasWarned = true;
}

export function recall(name, otherwise = null, area = "localStorage") {
  if (unsaved.has(area + name)) return unsaved.get(area + name) ?? otherwise;
  try {
    return JSON.parse(window[area].getItem(PREFIX + name)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

// A value of null forgets it.
export function remember(name, value, area = "localStorage") {
  try {
    if (value === null) window[area].removeItem(PREFIX + name);
    else window[area].setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(area + name);
  } catch {
    unsaved.set(area + name, value);
    warn();
  }
}

// `listener` gets the name of whatever another tab has remembered.
export function onRemembered(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("tokenloom", VERSION);
  request.onupgradeneeded = () => {
    const [, messages] = STORES.map((name) => request.result.createObjectStore(name, { keyPath: "id" }));
    messages.createIndex("chat", "chat");
  };
  return outcome(request);
}

const database = await open().catch(warn);

async function read(name, query) {
  try {
    return await outcome(query(database.transaction(name).objectStore(name)));
  } catch {
    return warn();
  }
}

export const readChats = async () => (await read("chats", (store) => store.getAll())) ?? [];
export const readMessages = async (chat) => (await read("messages", (store) => store.index("chat").getAll(chat))) ?? [];
export const readAttachments = async (id) => (await read("attachments", (store) => store.get(id)))?.images ?? [];

// `change` gets the stores by name. All its changes are made, or none. It resolves to whether they were.
export function write(change) {
  return new Promise((resolve) => {
    const fail = () => (warn(), resolve(false));
    try {
      const transaction = database.transaction(STORES, "readwrite");
      transaction.oncomplete = () => resolve(true);
      transaction.onabort = fail;
      change(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    } catch {
      fail();
    }
  });
}
