// The box in which a message is written. Each chat has a draft of its own, which is saved with every key.
import { $, fitHeight } from "./dom.js";
import { readPictures, thumbnails } from "./pictures.js";
import { readAttachments, recall, remember, write } from "./storage.js";

const DOUBLE_CLICK_MILLISECONDS = 500;
const box = $("message");
const hasKeyboard = matchMedia("(pointer: fine)");
let draftId = null;
let images = [];
let isBusy = false;
let sentAt = -Infinity;

export const draft = () => ({ text: box.value, images });
export const isEmpty = () => !box.value.trim() && !images.length;
export const focusComposer = () => hasKeyboard.matches && box.focus(); // on a phone that would raise the keyboard

function showImages(urls) {
  images = urls;
  $("attached").replaceChildren(...thumbnails(images, (index) => (setImages(images.filter((_, at) => at !== index)), box.focus())));
}

function setImages(urls) {
  showImages(urls);
  write(({ attachments }) => attachments.put({ id: draftId, images }));
}

async function attach(files) {
  const added = await readPictures(files);
  setImages([...images, ...added]);
}

export async function openDraft(id) {
  draftId = id;
  box.value = recall(`draft.${id}`, "");
  fitHeight(box);
  showImages([]);
  const stored = await readAttachments(id);
  if (draftId === id) showImages([...stored, ...images]);
}

// Empties the box. The stored draft goes only once `saving` has put the message into its chat.
export async function clearDraft(saving, nextId) {
  const [id, text] = [draftId, box.value];
  draftId = nextId;
  box.value = "";
  fitHeight(box);
  showImages([]);
  if (!(await saving)) return;
  if (recall(`draft.${id}`) === text) remember(`draft.${id}`, null);
  if (id !== draftId || !images.length) write(({ attachments }) => attachments.delete(id));
}

// Send and Stop are one button, so that it keeps the focus.
export function showBusy(busy) {
  isBusy = busy;
  $("send").textContent = busy ? "Stop" : "Send";
  $("send").classList.toggle("primary", !busy);
}

export function setUpComposer(send, stop) {
  $("send").onclick = (event) => {
    const isSecondClick = event.detail > 1 || (event.detail && performance.now() - sentAt < DOUBLE_CLICK_MILLISECONDS);
    if (isSecondClick) return;
    sentAt = isBusy ? -Infinity : performance.now();
    (isBusy ? stop : send)();
  };
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard.matches) return;
    event.preventDefault();
    if (!isBusy) send();
  };
}

box.oninput = () => {
  remember(`draft.${draftId}`, box.value || null);
  fitHeight(box);
};
addEventListener("resize", () => fitHeight(box));
box.onpaste = (event) => {
  // A spreadsheet's cells come as a picture too, and it is their text that is wanted.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
};
$("attach").onclick = () => $("file").click();
$("file").onchange = () => attach([...$("file").files]).then(() => ($("file").value = ""));
document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault(); // or the browser would leave the page for the file
  attach(event.dataTransfer.files);
};
