// Boxes inside the conversation: a message that is being edited, and the results of calls. What is typed is saved.
import { sendsMessage } from "./composer.js";
import { button, element, fitHeight } from "./dom.js";
import { pastedFiles, readPictures, thumbnails } from "./pictures.js";
import { recall, remember } from "./storage.js";

export const isBeingEdited = (message) => recall(`edit.${message.id}`) !== null;
export const beginEdit = (message) => remember(`edit.${message.id}`, message.text);

function savedBox(name, label, onEnter) {
  const box = element("textarea", { value: recall(name, ""), ariaLabel: label, rows: 1 });
  box.oninput = () => (remember(name, box.value), fitHeight(box));
  box.onkeydown = (event) => void (sendsMessage(event) && onEnter());
  requestAnimationFrame(() => fitHeight(box));
  return box;
}

// `save(text, images)` resolves to whether the new message has been stored. `close` is called when it is done with.
export function messageEditor(message, save, close) {
  const name = `edit.${message.id}`;
  const finish = () => (remember(name, null), close());
  let images = message.images ?? [];
  const submit = async () => (box.value.trim() || images.length) && (await save(box.value, images)) && finish();
  const box = savedBox(name, "Edit the message", submit);
  const pictures = element("div.pictures");
  const showImages = () => pictures.replaceChildren(...thumbnails(images, (index) => ((images = images.filter((_, at) => at !== index)), showImages())));
  showImages();
  box.onkeyup = ({ key }) => void (key === "Escape" && box.value === message.text && finish()); // never losing a change
  box.onpaste = async (event) => {
    if (message.role !== "user") return;
    images = [...images, ...(await readPictures(pastedFiles(event)))];
    showImages();
  };
  const note = element("span.note", {}, "The earlier version stays, as a branch.");
  const buttons = [button("", "Cancel", finish), button("primary", message.role === "user" ? "Send" : "Save", submit)];
  return element("div.editor", {}, pictures, box, element("div.editor-row", {}, note, buttons));
}

// `send(results)` resolves to whether they have been stored.
export function resultsEditor(answer, send) {
  const names = answer.calls.map((call, index) => `result.${answer.id}.${index}`);
  const submit = async () => {
    const results = answer.calls.map(({ id, name }, index) => ({ id, name, text: boxes[index].value }));
    if (await send(results)) names.forEach((name) => remember(name, null));
  };
  const boxes = answer.calls.map((call, index) => savedBox(names[index], `The result of ${call.name}`, submit));
  boxes.forEach((box, index) => (box.placeholder = `What ${answer.calls[index].name} returns`));
  const note = element("span.note", {}, "Nothing is run here: type the result yourself.");
  return element("div.editor.results", {}, boxes, element("div.editor-row", {}, note, button("primary", "Send result", submit)));
}
