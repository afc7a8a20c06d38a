"""The Lark grammar of an answer that may call tools."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenloom import cancellation
from tokenloom.decoding.schema import Rewritten, rewrite
from tokenloom.errors import RequestError
from tokenloom.options import Tool
from tokenloom.text.parser import ReplyLayout
from tokenloom.text.tool_formats import qwen3_coder as xml
from tokenloom.text.tool_formats.base import ToolFormat

MOST_IN_ANY_ORDER = 32  # a tool with more parameters gives them in the schema's order
ANY_TEXT = "/(?s:.*)/"
RAW_INPUT = "input"  # with its index, the name of a tool's own grammar
_MOST_JSON_CHARACTERS = 1 << 26  # each parameter's rule repeats its tool's definitions, so their sum needs a bound
_LISTING = {"type", "properties", "required", "additionalProperties"}
_ID = "/[A-Za-z0-9]{9}/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


class ToolGrammar:
    """`lark` is the grammar, and `ignored` the keywords that it does not enforce. For `probe`, see `rewrite`."""

    def __init__(self, layout: ReplyLayout, shape: ToolFormat, probe: bool) -> None:
        self.ignored: list[str] = []
        self._rules: list[str] = []
        self._json_rules: dict[str, str] = {}  # each one's name, by its schema
        self._json_characters = 0
        self._shape = shape
        self._probe = probe
        bodies = [
            f"@{RAW_INPUT}{index}" if tool.grammar else self._arguments(f"t{index}", tool)
            for index, tool in enumerate(layout.tools)
        ]
        self._answer(layout, bodies)

    @property
    def lark(self) -> str:
        return "\n".join(self._rules)

    def _answer(self, layout: ReplyLayout, bodies: Sequence[str]) -> None:
        shape = self._shape
        rules = self._rules
        own_id = f"({literal(shape.id_marker)} {_ID})?" if shape.id_marker else ""
        id_field = f"""({literal(', "id": "')} {_ID} "\\"")?""" if shape.id_field else ""
        calls: list[str] = []
        last_calls: list[str] = []
        for index, (tool, body) in enumerate(zip(layout.tools, bodies, strict=True)):
            if shape.bare:  # lazy, so that it cuts free text short
                rules.append(f"head{index}[lazy]: {literal(shape.head(tool.name))}")
            named = f"{literal(shape.before_name + tool.name)} {own_id} {literal(shape.after_name)}"
            head = f"head{index}" if shape.bare else named if own_id else literal(shape.head(tool.name))
            if tool.grammar:  # its grammar may swallow the closing text, so that is optional
                before, after = shape.around_raw_input()
                last_calls.append(f"{head} {literal(before)} {body} {literal(after)}?")
            else:
                calls.append(f"{head} {body} {id_field} {literal(shape.after_arguments)}")
        if calls:
            rules.append("call: " + "\n | ".join(calls))
        more = f"({literal(shape.separator)} call)*" if shape.separator and layout.many_calls else ""
        lead = ('" "? ' if shape.loose_lead else "") + literal(shape.lead)
        endings = [f"call {more} {literal(shape.closing)}", *last_calls] if calls else last_calls
        rules.append(f"calls: {lead} ({' | '.join(endings)})")
        rules.append(f"trigger[lazy]: {ANY_TEXT if layout.prose else ''} {literal(shape.trigger)}")
        starts = ["trigger calls"]
        if shape.bare:
            starts.append("calls")
        if layout.prose:
            starts.append("PROSE?")
        rules += [f"start: {' | '.join(starts)}", "PROSE: /(?s:.+)/"]

    def _arguments(self, name: str, tool: Tool) -> str:
        declared = tool.parameters or {"properties": {}}
        if "object" not in (kinds if isinstance(kinds := declared.get("type", "object"), list) else [kinds]):
            raise RequestError(f"{tool.param} must describe an object", tool.param)
        schema = rewrite({**declared, "type": "object"}, tool.strict, tool.param, self._probe)
        self.ignored += schema.ignored
        root = schema.root
        if root.keys() == {"type", "$ref"}:
            root = schema.definitions[root["$ref"].rpartition("/")[2]]
        is_listing = isinstance(root, dict) and root.keys() <= _LISTING
        if self._shape.syntax == "xml":
            return self._xml_arguments(name, tool, schema, root, is_listing)
        properties = _possible(root) if is_listing and root.get("additionalProperties") is False else {}
        if (
            tool.strict
            or not 1 < len(properties) <= MOST_IN_ANY_ORDER
            or not properties.keys() >= set(root.get("required", ()))
        ):
            return self._json_rule(schema.standalone(schema.root))
        members = {
            key: f"{literal(json.dumps(key, ensure_ascii=False) + ': ')} {self._json_rule(schema.standalone(value))}"
            for key, value in properties.items()
        }
        return f'"{{" {self._in_any_order(name, members, root.get("required", []), ", ")} "}}"'

    def _json_rule(self, schema: str) -> str:
        """The rule for a value. Tools have many equal ones, such as a plain string, and each is compiled only once."""
        cancellation.check()
        if schema not in self._json_rules:
            self._json_characters += len(schema)
            if self._json_characters > _MOST_JSON_CHARACTERS:
                raise RequestError("tools: their schemas are too intricate to compile", "tools", "grammar_error")
            self._json_rules[schema] = f"json{len(self._json_rules)}"
            self._rules.append(f"{self._json_rules[schema]}: %json {schema}")
        return self._json_rules[schema]

    def _in_any_order(self, name: str, members: dict[str, str], required: list[str], separator: str) -> str:
        """Each member at most once. A rule's parameter has a bit for each one that has come, required ones first."""
        order = [*required, *(key for key in members if key not in required)]
        self._rules += [f"{name}_m{index}: {members[key]}" for index, key in enumerate(order)]
        picks = (f"{name}_m{index} {name}_rest::set_bit({index}) %if bit_clear({index})" for index in range(len(order)))
        self._rules.append(f"{name}_pick::_ : " + "\n | ".join(picks))
        done = f"%if is_ones([0:{len(required)}])" if required else ""
        more = f"{literal(separator)} {name}_pick::_ %if not(is_ones([0:{len(order)}]))"
        self._rules += [f'{name}_rest::_ : "" {done}\n | {more}', f"{name}: {name}_pick::0x0"]
        return name if required else f"{name}?"

    def _xml_arguments(self, name: str, tool: Tool, schema: Rewritten, root: Any, is_listing: bool) -> str:
        root = root if isinstance(root, dict) else {}
        if not is_listing:
            self._give_up(tool, "#/" + min(root.keys() - _LISTING, default="$ref"))
        declared = tool.parameters or {}
        required = root.get("required", [])
        extra = root.get("additionalProperties", True)
        members = {}
        for index, (key, value) in enumerate((dict.fromkeys(required, extra) | _possible(root)).items()):
            if xml.AFTER_KEY in key:
                raise RequestError(f"{tool.param}: this model cannot write a parameter named {key!r}", tool.param)
            body = self._xml_value(
                f"{name}_v{index}", tool, key, xml.Parameter.named(key, declared), schema.standalone(value)
            )
            members[key] = f"{literal(xml.BEFORE_KEY + key + xml.AFTER_KEY)} ({body})"
        if not members and extra is True:
            free = self._xml_value(f"{name}_v", tool, "", xml.Parameter.named("", declared), schema.standalone(True))
            return f"({literal(xml.BEFORE_KEY)} /[^<>\\n]+/ {literal(xml.AFTER_KEY)} ({free}))*"
        if not tool.strict and 1 < len(members) <= MOST_IN_ANY_ORDER:
            return self._in_any_order(name, members, required, "")
        return " ".join(f"({member}){'' if key in required else '?'}" for key, member in members.items())

    def _xml_value(self, name: str, tool: Tool, key: str, parameter: xml.Parameter, as_json: str) -> str:
        """A value and its closing tag."""
        cancellation.check()
        closing = literal(xml.AFTER_VALUE)
        words = [word for word, value in xml.PYTHON_WORDS.items() if parameter.allows(value)]
        if not parameter.strings:
            return f"({' | '.join([self._json_rule(as_json), *map(literal, words)])}) {closing}"
        texts = [self._xml_string(tool, key, branch) for branch in parameter.strings]
        texts += [literal(word) for word in words]
        if parameter.allows(None):
            texts.append('"null"')
        if parameter.allows(True):
            texts += ['"true"', '"false"']
        if "integer" in parameter.others:
            texts.append("/-?(0|[1-9][0-9]*)/")
        if "number" in parameter.others:
            texts.append(r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/")
        self._rules.append(
            f"{name.upper()}: ({' | '.join(texts)}) & ~({ANY_TEXT} {literal(xml.AFTER_VALUE[:-1])} {ANY_TEXT})"
        )
        self._rules.append(f"{name}[lazy]: {name.upper()} {closing}")
        return name

    def _xml_string(self, tool: Tool, key: str, schema: dict[str, Any]) -> str:
        parts = [ANY_TEXT]
        for keyword, value in schema.items():
            if keyword in ("enum", "const"):
                options = [text for text in (value if keyword == "enum" else [value]) if isinstance(text, str)]
                parts.append("(" + " | ".join(literal(text) or '""' for text in options) + ")")
            elif keyword in ("minLength", "maxLength") and type(value) is int:
                parts.append(f"/(?s:.{{{value},}})/" if keyword == "minLength" else f"/(?s:.{{0,{value}}})/")
            elif keyword == "pattern" and re.fullmatch(r"\^[^|\n]*[^\\]\$", str(value)) and not self._probe:
                parts.append("/" + re.sub(r"(\\.)|/", lambda found: found[1] or r"\/", value[1:-1]) + "/")
            elif keyword in ("pattern", "format", "allOf", "anyOf", "oneOf", "$ref"):
                self._give_up(tool, f"#/properties/{key}/{keyword}")
        return "(" + " & ".join(parts) + ")"

    def _give_up(self, tool: Tool, path: str) -> None:
        if tool.strict:
            message = f"{tool.param}: {path} cannot be enforced in this model's tool-call format"
            raise RequestError(message, tool.param, "unsupported_schema")
        self.ignored.append(tool.param + path)


def _possible(node: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in node.get("properties", {}).items() if value is not False}
