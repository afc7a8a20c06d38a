"""A chat template, run in Jinja's sandbox with the extras that transformers gives it."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom import cancellation
from tokenloom.errors import SetupError

_LARGEST_PRODUCT = 1 << 24


class TemplateRefusal(Exception):
    """The template cannot render this conversation."""


class TemplateOverrun(TemplateRefusal):
    """It ran too long, or wrote too much."""


class _Generation(Extension):
    """`{% generation %}` marks text for training. Here it changes nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template is someone else's code, so it gets a deadline and cannot build huge values in one operation."""

    intercepted_binops = frozenset(["*", "**"])

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        cancellation.check()
        return super().call(__context, __obj, *args, **kwargs)

    def getattr(self, obj: Any, attribute: str) -> Any:
        cancellation.check()
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Some templates keep a list of their own as they go. What we pass them is a copy.
        return (isinstance(obj, list) and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else side for side in (left, right)]
        if abs(sizes[0] * sizes[1]) > (_LARGEST_PRODUCT if operator == "*" else 10_000):
            raise TemplateOverrun("it builds a value that is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise TemplateRefusal(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(value, Iterator):  # from a filter such as `map`
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Template:
    """A compiled template, which any thread may render. `variables` are the names that it reads."""

    def __init__(self, source: str, seconds: float = 10.0, characters: int = 1 << 26) -> None:
        self.source = source
        self._seconds = seconds
        self.max_characters = characters
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = sandbox.from_string(source)
            self.variables = meta.find_undeclared_variables(sandbox.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template has an error on line {error.lineno}: {error.message}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """Raises TemplateRefusal for whatever goes wrong inside the template."""
        parts = []
        length = 0
        try:
            with cancellation.time_limit(self._seconds):
                for part in self._template.generate(variables):
                    cancellation.check()
                    parts.append(part)
                    length += len(part)
                    if length > self.max_characters:
                        raise TemplateOverrun(f"it wrote more than {self.max_characters} characters")
        except cancellation.OutOfTime:
            raise TemplateOverrun("it took too long") from None
        except TemplateRefusal:
            raise
        except Exception as error:  # a template can raise anything that Python can
            raise TemplateRefusal(str(error) or type(error).__name__) from None
        return "".join(parts)
