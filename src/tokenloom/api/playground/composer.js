// The box in which a message is written. Each chat has a draft of its own, which is saved with every key.
import { $, fitHeight, toast } from "./dom.js";
import { pastedFiles, readPictures, thumbnails } from "./pictures.js";
import { onRemembered, readAttachments, recall, remember, write } from "./storage.js";

const DOUBLE_CLICK_MILLISECONDS = 500;
const box = $("message");
const hasKeyboard = matchMedia("(pointer: fine)");
let draftId = null;
let images = [];
let onChange = () => {};
let isBusy = false;
let sentAt = -Infinity;

export const draft = () => ({ text: box.value, images });
export const isEmpty = () => !box.value.trim() && !images.length;
export const focusComposer = () => hasKeyboard.matches && box.focus(); // on a phone that would raise the keyboard

// Enter does, unless there is no Shift with which to break a line.
export function sendsMessage(event) {
  const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard.matches;
  if (sends) event.preventDefault();
  return sends;
}

function showImages(urls) {
  images = urls;
  $("attached").replaceChildren(...thumbnails(images, (index) => (setImages(images.filter((_, at) => at !== index)), box.focus())));
}

function setImages(urls) {
  showImages(urls);
  write(({ attachments }) => attachments.put({ id: draftId, images }));
  onChange();
}

async function attach(files) {
  const added = await readPictures(files);
  setImages([...images, ...added]);
}

export const draftText = (id) => recall(`draft.${id}`, "");

function showText(text) {
  box.value = text;
  fitHeight(box);
}

export async function openDraft(id) {
  const early = draftId === null ? box.value : ""; // typed while the page was loading
  draftId = id;
  showText(draftText(id) + early);
  if (early) box.oninput();
  showImages([]);
  const stored = await readAttachments(id);
  if (draftId === id) showImages([...stored, ...images]);
}

// Empties the box. The stored draft goes only once `saving` has put the message into its chat.
export async function clearDraft(saving) {
  const [id, text] = [draftId, box.value];
  showText("");
  showImages([]);
  await saving;
  if (draftText(id) === text) remember(`draft.${id}`, null);
  if (id !== draftId || !images.length) write(({ attachments }) => attachments.delete(id));
}

// Returns a function that brings it back.
export async function discardDraft(id) {
  const [text, pictures] = [draftText(id), await readAttachments(id)];
  const store = (text, images) => {
    remember(`draft.${id}`, text || null);
    return write(({ attachments }) => (images.length ? attachments.put({ id, images }) : attachments.delete(id)));
  };
  store("", []);
  return () => store(text, pictures);
}

// Send and Stop are one button, so that it keeps the focus.
export function showBusy(busy) {
  isBusy = busy;
  $("send").textContent = busy ? "Stop" : "Send";
  $("send").classList.toggle("primary", !busy);
}

// `changed` is called whenever the draft has.
export function setUpComposer(send, stop, changed) {
  onChange = changed;
  $("send").onclick = (event) => {
    const isSecondClick = event.detail > 1 || (event.detail && performance.now() - sentAt < DOUBLE_CLICK_MILLISECONDS);
    if (isSecondClick) return;
    sentAt = isBusy ? -Infinity : performance.now();
    (isBusy ? stop : send)();
  };
  box.onkeydown = (event) => {
    if (!sendsMessage(event)) return;
    if (isBusy) toast("An answer is still being written. Stop ends it.");
    else send();
  };
}

box.oninput = () => {
  if (draftId === null) return;
  remember(`draft.${draftId}`, box.value || null);
  fitHeight(box);
  onChange();
};
onRemembered((name) => name === `draft.${draftId}` && showText(draftText(draftId)));
addEventListener("resize", () => fitHeight(box));
document.onpaste = (event) => {
  const files = pastedFiles(event);
  if (files.length) attach(files);
};
$("attach").onclick = () => $("file").click();
$("file").onchange = () => attach([...$("file").files]).then(() => ($("file").value = ""));
document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // or the browser would leave the page for the file
  attach(event.dataTransfer.files);
};
