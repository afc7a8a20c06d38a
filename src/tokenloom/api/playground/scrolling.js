// The conversation follows its own end until the user scrolls up, and again once they are back there.
import { $ } from "./dom.js";

const AT_THE_END = 4; // pixels
const FAR = 200;
const scroller = $("scroller");
let follows = true;
let lastTop = 0;

const distance = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export function scrollToEnd() {
  follows = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  follows = distance() < AT_THE_END || (follows && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
  $("to-end").hidden = follows || distance() < FAR;
};
$("to-end").onclick = scrollToEnd;

// What the user opens, such as a card or an editor, must not push itself out of sight.
for (const name of ["click", "keydown"]) {
  $("log").addEventListener(name, () => (follows &&= $("log").ariaBusy === "true"), true);
}

const observer = new ResizeObserver(() => {
  if (follows && scroller.scrollTop >= Math.min(lastTop, scroller.scrollHeight - scroller.clientHeight) - 1) scrollToEnd();
  $("to-end").hidden = follows || distance() < FAR;
});
for (const watched of [scroller, $("log")]) observer.observe(watched);
