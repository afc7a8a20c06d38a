// A chat is a tree of messages. An edit, a retry or a ban adds a sibling, so nothing that was said is overwritten.
// Every message has an id, its chat's, a parent's (or null), a role, and when it was made and last chosen.
import { readMessages, write } from "./storage.js";

const tabs = new BroadcastChannel("tokenloom");
let latestStamp = 0;

// The time, but never the same twice, since it orders siblings.
const stamp = () => (latestStamp = Math.max(Date.now(), latestStamp + 1));

// crypto.randomUUID is missing on plain HTTP.
const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");

export const onChangeElsewhere = (listener) => (tabs.onmessage = ({ data }) => listener(data));
export const hasFailed = (message) => Boolean(message?.error) && !message.text && !message.calls.length;

export class Chat {
  messages = new Map();
  running = null; // the answer that is being written, and its AbortController
  #loading = null;

  constructor({ id = newId(), title = "", updated = stamp() } = {}) {
    this.record = { id, title, updated };
  }

  get id() {
    return this.record.id;
  }

  // Only once: from then on, other tabs tell of their changes.
  load() {
    this.#loading ??= readMessages(this.id).then((stored) => {
      for (const message of stored) if (!this.messages.has(message.id)) this.messages.set(message.id, message);
    });
    return this.#loading;
  }

  childrenOf(parent) {
    return [...this.messages.values()].filter((each) => each.parent === parent).sort((a, b) => a.made - b.made);
  }

  // What is shown: from the start, the child that was chosen last.
  path() {
    const chosen = new Map();
    for (const message of this.messages.values()) {
      if (message.chosen > (chosen.get(message.parent)?.chosen ?? 0)) chosen.set(message.parent, message);
    }
    const path = [];
    for (let next = chosen.get(null); next; next = chosen.get(next.id)) path.push(next);
    return path;
  }

  upTo(id) {
    const path = [];
    for (let message = this.messages.get(id); message; message = this.messages.get(message.parent)) path.unshift(message);
    return path;
  }

  // It is not stored until it is saved.
  add(parent, fields) {
    const now = stamp();
    const message = { ...fields, id: newId(), chat: this.id, parent, made: now, chosen: now };
    this.messages.set(message.id, message);
    this.record.updated = now;
    return message;
  }

  save(...messages) {
    return this.#change({ put: messages.filter(({ id }) => this.messages.has(id)) });
  }

  // Only these fields are written, since another tab may have more of the message than this one.
  amend(message, fields) {
    return this.#change({ amended: [{ ...fields, id: message.id }] });
  }

  choose(message) {
    this.amend(message, { chosen: stamp() });
  }

  // One of several branches goes with all that followed it. Otherwise what followed stays: a question goes with its
  // answers, and an answer leaves an empty one in its place. Returns how many went, and a function that undoes it.
  remove(message) {
    const isBranch = this.childrenOf(message.parent).length > 1;
    const gone = [message];
    const goesToo = (each) => isBranch || (message.role !== "assistant" && each.role !== "user");
    for (const each of gone) gone.push(...this.childrenOf(each.id).filter(goesToo));
    const kept = gone.flatMap(({ id }) => this.childrenOf(id)).filter((each) => !gone.includes(each));
    const shown = this.path();
    const before = kept.map(({ id, parent }) => ({ id, parent }));
    if (!isBranch && message.role === "assistant") {
      const blank = { ...message, text: "", thinking: "", calls: [], tokens: [], timings: null, error: null, ending: "deleted" };
      this.messages.set(message.id, blank);
      this.save(blank);
    } else {
      const moved = kept.map((each) => ({ id: each.id, parent: message.parent, chosen: shown.includes(each) ? stamp() : each.chosen }));
      this.#change({ removed: gone.map(({ id }) => id), amended: moved });
    }
    const undo = () => {
      message.chosen = stamp();
      for (const each of gone) this.messages.set(each.id, each);
      this.#change({ put: gone, amended: before });
    };
    return { count: gone.length, undo };
  }

  // Call `load` first. Saving all its messages again undoes it.
  erase() {
    tabs.postMessage({ record: this.record, isErased: true });
    return write((stores) => {
      stores.chats.delete(this.id);
      for (const id of this.messages.keys()) stores.messages.delete(id);
    });
  }

  // A change of this tab's, or of another's.
  take({ put = [], amended = [], removed = [] }) {
    for (const message of put) {
      const known = this.messages.get(message.id);
      const isTheSame = known && (known.ending === "deleted") === (message.ending === "deleted");
      this.messages.set(message.id, isTheSame ? Object.assign(known, message) : message);
    }
    for (const fields of amended) Object.assign(this.messages.get(fields.id) ?? {}, fields);
    for (const id of removed) this.messages.delete(id);
  }

  #change({ put = [], amended = [], removed = [] }) {
    this.take({ put, amended, removed });
    const [first] = this.path();
    this.record.title = first ? first.text.trim().slice(0, 80) || "An image" : "";
    tabs.postMessage({ record: this.record, put, amended, removed });
    return write(({ chats, messages }) => {
      chats.put(this.record);
      for (const message of put) messages.put(message);
      for (const id of removed) messages.delete(id);
      for (const fields of amended) {
        messages.get(fields.id).onsuccess = ({ target }) => target.result && messages.put({ ...target.result, ...fields });
      }
    });
  }
}
