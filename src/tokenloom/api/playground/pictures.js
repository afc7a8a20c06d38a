// Images that go with a message, as data URLs.
import { element, iconButton, toast } from "./dom.js";

const KINDS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const LARGEST = 20e6;

const asDataUrl = (file) =>
  new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });

export async function readPictures(files) {
  const usable = [...files].filter((file) => KINDS.includes(file.type) && file.size <= LARGEST);
  const refused = [...files].find((file) => !usable.includes(file));
  if (refused) toast(`${refused.name} was not added: an image is a PNG, JPEG, WebP or GIF file of up to 20 MB.`);
  return (await Promise.all(usable.map(asDataUrl))).filter(Boolean);
}

// A spreadsheet's cells come as a picture too, and it is their text that is wanted.
export function pastedFiles(event) {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return [];
  event.preventDefault();
  event.stopPropagation();
  return [...files];
}

// With `remove`, each has a button that calls it with the image's index.
export const thumbnails = (urls, remove = null) =>
  urls.map((src, index) =>
    element("span.picture", {}, element("img", { src, alt: `Image ${index + 1}` }), remove && iconButton("close", "Remove the image", () => remove(index))),
  );
