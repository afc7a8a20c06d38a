// Colours for code. It knows no language, only what most have in common: comments, strings, numbers and keywords.
import { element } from "./dom.js";

const PLAIN = /^(|text|txt|plain|plaintext|markdown|md|console|output)$/i;
const HASH_COMMENTS = /^(py|python\d?|sh|bash|shell|zsh|ruby|rb|perl|r|ya?ml|toml|make(file)?|dockerfile|ini|powershell)$/i;
const KEYWORDS =
  "and as async await break case catch class const continue def default do elif else enum except export extends " +
  "false False finally fn for from func function if impl import in interface is lambda let match mut new nil None " +
  "not null or package pass private pub public raise return self static struct switch this throw true True try " +
  "type use var void while with yield";
const COMMON = [
  /(?<string>"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n]){0,2000}"|(?<!\w\w)'(?:\\.|[^'\\\n]){0,2000}')/.source,
  /(?<number>\b\d[\d_.]*\b)/.source,
  `(?<keyword>\\b(?:${KEYWORDS.replaceAll(" ", "|")})\\b)`,
];
const withComments = (comment) => new RegExp([comment.source, ...COMMON].join("|"), "g");
const HASHED = withComments(/(?<comment>(?<!\S)#.*)/);
const SLASHED = withComments(/(?<comment>(?<!:)\/\/.*|\/\*[^]*?(?:\*\/|$))/);

export function highlighted(text, language) {
  const pieces = [];
  let start = 0;
  for (const match of PLAIN.test(language) ? [] : text.matchAll(HASH_COMMENTS.test(language) ? HASHED : SLASHED)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    pieces.push(text.slice(start, match.index), element(`span.${kind}`, {}, match[0]));
    start = match.index + match[0].length;
  }
  return [...pieces, text.slice(start)];
}
