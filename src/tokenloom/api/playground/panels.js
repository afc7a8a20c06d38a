// The list of chats and the settings. Where there is room they stand beside the conversation, and elsewhere over it.
import { $, icon } from "./dom.js";
import { recall, remember } from "./storage.js";

const ROOM = { chats: matchMedia("(min-width: 900px)"), settings: matchMedia("(min-width: 1200px)") };
let drawer = null; // the panel that lies over the conversation

const isOpen = (name) => (ROOM[name].matches ? recall(`shows.${name}`, true) : drawer === name);

function arrange() {
  if (drawer && ROOM[drawer].matches) drawer = null;
  for (const name in ROOM) {
    $(name).hidden = !isOpen(name);
    $(name).classList.toggle("drawer", drawer === name);
    $(`show-${name}`).ariaExpanded = String(isOpen(name));
  }
  $("shade").hidden = !drawer;
  document.querySelector("main").inert = Boolean(drawer);
}

export function showPanel(name, shows) {
  if (ROOM[name].matches) remember(`shows.${name}`, shows);
  else drawer = shows ? name : null;
  arrange();
  if (drawer) $(name).querySelector(".close").focus();
  else if (!shows) $(`show-${name}`).focus();
}

export const closeDrawer = () => drawer && showPanel(drawer, false);

for (const name in ROOM) {
  $(`show-${name}`).onclick = () => showPanel(name, !isOpen(name));
  $(name).querySelector(".close").onclick = closeDrawer;
  ROOM[name].onchange = arrange;
}
for (const holder of document.querySelectorAll("[data-icon]")) holder.prepend(icon(holder.dataset.icon));
$("shade").onclick = closeDrawer;
$("in-force").onclick = () => showPanel("settings", true);
document.addEventListener("keydown", ({ key }) => key === "Escape" && closeDrawer());
arrange();
