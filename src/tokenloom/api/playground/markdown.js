// The Markdown that models write, as elements. Whatever a model writes ends up as text: HTML shows as it was typed,
// a link shows its address and leads nowhere, and no image is fetched.
import { button, copy, element } from "./dom.js";
import { highlighted } from "./highlight.js";

const FENCE = /^(\s*)(`{3,}|~{3,})\s*([\w+#.-]*)[^`]*$/;
const LATE_FENCE = /^([^`]*[^`\s]) *(`{3}[\w+#.-]+) *$/; // one that a model opens at the end of a sentence
const FORMULA = /^\s*(\$\$|\\\[)/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*?)(?: #+)?$/;
const UNDERLINE = /^={3,} *$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const DIVIDER = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const DEEPEST = 12;
const LONGEST_COLOURED_LIVE = 2000; // characters; a longer block gets its colours once it has stopped growing
// Each span is bounded, so that a line of stars takes no time in the square of its length.
const SPANS = new RegExp(
  [
    /(?<formula>\\\([^]{1,500}?\\\)|\\\[[^]{1,500}?\\\]|\$\$[^]{1,500}?\$\$|\$[^\s$\d][^$`\n]{0,200}(?<!\s)\$(?!\d))/,
    /\\(?<escaped>[`*_#|~<>.!+-])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>(?!`)/,
    /\*\*\*(?<both>[^\s*].{0,500}?)(?<!\s)\*\*\*/,
    /\*\*(?<strong>\S[^]{0,500}?)(?<!\s)\*\*(?!\*)/,
    /(?<!\w)__(?<words>[^\s_]{1,100} [^_\n]{1,400})__(?!\w)/, // a single word so marked is more likely Python's
    /(?<![\w*])\*(?<em>[^\s*](?:\*\*|[^*\n]){0,500}?)(?<![\s*])\*(?![\w*])/,
    /(?<!\w)_(?<underscored>[^\s_][^_\n]{0,500}?)(?<!\s)_(?!\w)/,
    /~~(?<struck>\S.{0,500}?)~~/,
    /!?\[(?<label>[^\][\n]{0,300})\]\((?<address>[^\s)]{1,1000})(?: "[^"\n]{0,200}")?\)/,
  ].map(({ source }) => source).join("|"),
  "g",
);

function span(groups, depth) {
  const inner = (text) => spans(text, depth + 1);
  if (groups.escaped) return groups.escaped;
  if (groups.code) return element("code", {}, groups.code);
  if (groups.both) return element("strong", {}, element("em", {}, inner(groups.both)));
  if (groups.formula) return element("span.formula", {}, groups.formula);
  if (groups.strong ?? groups.words) return element("strong", {}, inner(groups.strong ?? groups.words));
  if (groups.struck) return element("del", {}, inner(groups.struck));
  if (groups.address && groups.address === groups.label) return groups.address;
  if (groups.address) return element("span", {}, inner(groups.label), element("span.address", {}, ` (${groups.address})`));
  return element("em", {}, inner(groups.em ?? groups.underscored));
}

function spans(text, depth = 0) {
  const found = [];
  let start = 0;
  for (const match of depth < DEEPEST ? text.matchAll(SPANS) : []) {
    found.push(text.slice(start, match.index), span(match.groups, depth));
    start = match.index + match[0].length;
  }
  return [...found, text.slice(start)];
}

const indentOf = (line) => line.length - line.trimStart().length;
const unindented = (line, most) => line.slice(Math.min(indentOf(line), most));
const beginsTable = (lines, at) => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
const beginsBlock = (lines, at) => [FENCE, FORMULA, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(lines[at])) || beginsTable(lines, at);

function until(lines, from, stops) {
  while (from < lines.length && !stops(lines[from], from)) from++;
  return from;
}

export function codeBlock(text, title) {
  const code = element("code", {}, highlighted(text, title));
  const head = element("div.code-head", {}, element("span", {}, title), button("quiet", "Copy", () => copy(code.textContent)));
  return element("div.code-block", {}, head, element("pre", { tabIndex: 0 }, code));
}

// A block that grows keeps its frame, or its button would be replaced in the middle of a click.
function grow(block, text, title, isWhole) {
  const code = block.querySelector("code");
  const shown = code.textContent;
  if (!isWhole && text.length > LONGEST_COLOURED_LIVE && text.startsWith(shown)) code.append(text.slice(shown.length));
  else code.replaceChildren(element("span", {}, highlighted(text, title)));
  code.normalize();
}

// Each reader gives the line after its block, a function that makes the element, and perhaps one that updates it.
function readCode(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE);
  let inner = 0; // a block of Markdown may have blocks of its own
  const closes = (line) => {
    const [, , other = "", name] = line.match(FENCE) ?? [];
    if (name && /^(markdown|md)$/.test(language)) inner++;
    return other.startsWith(fence) && !name && inner-- === 0;
  };
  const end = until(lines, at + 1, closes);
  const text = () => lines.slice(at + 1, end).map((line) => unindented(line, indent.length)).join("\n");
  return [end + 1, () => codeBlock(text(), language), (block) => grow(block, text(), language, end < lines.length)];
}

// It is shown as it was written: its signs are no bullets, and its stars no emphasis.
function readFormula(lines, at) {
  const [opening, mark] = lines[at].match(FORMULA);
  const closing = mark === "$$" ? "$$" : "\\]";
  const isOneLine = lines[at].includes(closing, opening.length);
  if (isOneLine) return [at + 1, () => element("p", {}, spans(lines[at]))];
  const end = until(lines, at + 1, (line) => line.includes(closing) || !line.trim()) + 1;
  return [end, () => element("p.formula", {}, lines.slice(at, end).join("\n").trimEnd())];
}

function readList(lines, at, depth) {
  const [, indent, marker] = lines[at].match(ITEM);
  const isNumbered = /\d/.test(marker);
  const isInside = (line) => !line.trim() || indentOf(line) > indent.length + 1;
  const items = [];
  let end = at;
  for (let found; (found = lines[end]?.match(ITEM)) && /\d/.test(found[2]) === isNumbered && !RULE.test(lines[end]); ) {
    const next = until(lines, end + 1, (line) => !isInside(line));
    const first = lines[end].slice(found[0].length).replace(/^\[( |x)\] /i, (_, mark) => (mark === " " ? "☐ " : "☑ "));
    items.push([first, ...lines.slice(end + 1, next).map((line) => unindented(line, found[0].length))]);
    end = next;
  }
  const made = () => items.map((item) => element("li", {}, elements(item, depth + 1)));
  return [end, () => (isNumbered ? element("ol", { dir: "auto", start: parseInt(marker) }, made()) : element("ul", { dir: "auto" }, made()))];
}

function readTable(lines, at) {
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const cells = (line) => line.trim().replace(/^\|/, "").match(/(?:`[^`]*`|\\\||[^|])+\|?|\|/g)?.map((cell) => cell.replace(/\|$/, "").trim()) ?? [];
  const sides = cells(lines[at + 1]).map((cell) => (cell.endsWith(":") ? (cell.startsWith(":") ? "center" : "end") : ""));
  const cell = (tag, text, index) => {
    const node = element(tag, {}, spans(text));
    node.style.textAlign = sides[index] ?? "";
    return node;
  };
  const row = (tag, line) => element("tr", {}, cells(line).map((text, index) => cell(tag, text, index)));
  const rows = () => [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
  return [end, () => element("div.table", { tabIndex: 0 }, element("table", {}, rows()))];
}

function readBlock(lines, at, depth) {
  const line = lines[at];
  const heading = line.match(HEADING);
  if (FENCE.test(line)) return readCode(lines, at);
  if (FORMULA.test(line)) return readFormula(lines, at);
  if (heading) return [at + 1, () => element(`h${Math.min(heading[1].length + 2, 6)}`, {}, spans(heading[2]))];
  if (RULE.test(line)) return [at + 1, () => element("hr")];
  if (ITEM.test(line) && depth < DEEPEST) return readList(lines, at, depth);
  if (beginsTable(lines, at)) return readTable(lines, at);
  if (QUOTE.test(line) && depth < DEEPEST) {
    const end = until(lines, at, (each) => !QUOTE.test(each));
    return [end, () => element("blockquote", {}, elements(lines.slice(at, end).map((each) => each.replace(QUOTE, "")), depth + 1))];
  }
  const end = until(lines, at + 1, (each, index) => !each.trim() || beginsBlock(lines, index));
  if (end === at + 2 && UNDERLINE.test(lines[at + 1])) return [end, () => element("h3", {}, spans(line))];
  return [end, () => element("p", { dir: "auto" }, spans(lines.slice(at, end).join("\n")))];
}

function* blocks(lines, depth) {
  for (let at = 0; (at = until(lines, at, (line) => line.trim())) < lines.length; ) {
    const [end, make, update] = readBlock(lines, at, depth);
    yield { source: lines.slice(at, end).join("\n"), head: lines[at], make, update };
    at = end;
  }
}

const elements = (lines, depth) => [...blocks(lines, depth)].map(({ make }) => make());

// As an answer grows, only the blocks that have changed are made again, so a selection in the others stays.
export class MarkdownView {
  node = element("div.markdown");
  #text = "";
  #blocks = [];

  update(text) {
    if (text === this.#text) return;
    const lines = text.split(/\r\n|[\n\r\u2028\u2029]/).flatMap((line) => line.match(LATE_FENCE)?.slice(1) ?? line);
    const found = [...blocks(lines, 0)];
    let same = 0;
    while (same < found.length && found[same].source === this.#blocks[same]?.source) same++;
    if (found[same]?.update && found[same].head === this.#blocks[same]?.head) found[same].update(this.node.children[same++]);
    while (this.node.children.length > same) this.node.lastChild.remove();
    for (const { make } of found.slice(same)) this.node.append(make());
    [this.#text, this.#blocks] = [text, found];
  }
}
