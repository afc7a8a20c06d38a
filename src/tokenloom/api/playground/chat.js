// A chat is a tree of messages. An edit, a retry or a ban adds a sibling, so nothing that was said is overwritten.
// Every message has an id, its chat's, a parent's (or null), a role, and when it was made and last chosen.
import { readMessages, write } from "./storage.js";

let latestStamp = 0;

// The time, but never the same twice, since it orders siblings.
const stamp = () => (latestStamp = Math.max(Date.now(), latestStamp + 1));

// crypto.randomUUID is missing on plain HTTP.
const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");

export const hasFailed = (message) => Boolean(message?.error) && !message.text && !message.calls.length;

export class Chat {
  messages = new Map();
  running = null; // the answer that is being written, and its AbortController

  constructor(record = { id: newId(), title: "", updated: 0 }) {
    this.record = record;
  }

  get id() {
    return this.record.id;
  }

  async load() {
    const stored = await readMessages(this.id);
    for (const message of stored) if (!this.messages.has(message.id)) this.messages.set(message.id, message);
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
    this.record.title ||= fields.text.trim().slice(0, 80) || "An image";
    this.record.updated = now;
    return message;
  }

  choose(message) {
    message.chosen = stamp();
    this.save(message);
  }

  save(...messages) {
    return write((stores) => {
      stores.chats.put(this.record);
      for (const message of messages) if (this.messages.has(message.id)) stores.messages.put(message);
    });
  }

  // A question goes with its answers. What came after stays, and moves up. Returns a function that undoes it.
  remove(message) {
    const answers = message.role === "assistant" ? [] : this.childrenOf(message.id).filter((each) => each.role === "assistant");
    const gone = [message, ...answers];
    const others = this.childrenOf(message.parent).filter((each) => each !== message && each.role === "assistant");
    const newParent = message.role === "assistant" && others.length ? others.at(-1).id : message.parent;
    const shown = this.path();
    const moved = gone.flatMap((each) => this.childrenOf(each.id)).filter((each) => !gone.includes(each));
    const parents = moved.map((each) => each.parent);
    for (const each of gone) this.messages.delete(each.id);
    for (const each of moved) Object.assign(each, { parent: newParent, chosen: shown.includes(each) ? stamp() : each.chosen });
    write((stores) => {
      for (const each of gone) stores.messages.delete(each.id);
      for (const each of moved) stores.messages.put(each);
    });
    return () => {
      moved.forEach((each, index) => (each.parent = parents[index]));
      for (const each of gone) this.messages.set(each.id, each);
      this.save(...gone, ...moved);
    };
  }

  // Call `load` first. Saving all its messages again undoes it.
  erase() {
    return write((stores) => {
      stores.chats.delete(this.id);
      for (const id of this.messages.keys()) stores.messages.delete(id);
    });
  }
}
