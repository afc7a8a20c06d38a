"""The standard's string formats. Each regex takes the usual spellings, and only strings that are valid."""

from functools import cache

from tokenloom.grammar.budget import Budget
from tokenloom.grammar.pattern import read_pattern
from tokenloom.grammar.regex import Regex

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_SPAN_OF_TIME = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_SPAN_OF_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_IPV6 = "|".join(
    [
        ":".join([_GROUP] * 8),
        *(f"{':'.join([_GROUP] * before)}::(?:{_GROUP}(?::{_GROUP}){{0,{6 - before}}})?" for before in range(7)),
    ]
)

_UNRESERVED = f"(?:[A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"(?:{_UNRESERVED}|[:@])"
_AUTHORITY = rf"//(?:(?:{_UNRESERVED}|:)+@)?(?:{_UNRESERVED}*|\[(?:{_IPV6})\])(?::[0-9]{{1,5}})?(?:/{_SEGMENT}*)*"
_ENDING = rf"(?:\?(?:{_SEGMENT}|[/?])*)?(?:#(?:{_SEGMENT}|[/?])*)?"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{_AUTHORITY}|/?{_SEGMENT}+(?:/{_SEGMENT}*)*){_ENDING}"
_RELATIVE = f"(?:{_AUTHORITY}|/|(?:/{_SEGMENT}+|{_UNRESERVED}+)(?:/{_SEGMENT}*)*)?{_ENDING}"
_VARIABLE = r"[A-Za-z0-9_]+\*?"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"

_ESCAPE = r"\\[dDwWsSnrt.*+?()\[\]{}|^$\\/-]"
_CLASS = rf"\[\^?(?:a-z|A-Z|a-f|A-F|0-9|1-9|[^\\\[\]^-]|{_ESCAPE})+-?\]"
_COUNTS = "|".join(["[0-9]{1,3},?", "[0-9],[1-9][0-9]{1,2}", *(f"{low},[{low}-9]" for low in range(10))])
_QUANTIFIER = rf"(?:(?:[*+?]|\{{(?:{_COUNTS})\}})\??)?"
_ATOM = rf"(?:[^\\*+?()\[\]{{}}|^$]|{_ESCAPE}|{_CLASS}){_QUANTIFIER}|[|^$]|\\b"


def _expression(depth: int) -> str:
    """A regex whose groups go only so deep."""
    group = rf"|\((?:\?:)?{_expression(depth - 1)}\){_QUANTIFIER}" if depth else ""
    return f"(?:{_ATOM}{group})*"


_PATTERNS = {
    "date-time": f"{_DATE}T{_TIME}",
    "date": _DATE,
    "time": _TIME,
    "duration": f"P(?:{_SPAN_OF_DAYS}(?:{_SPAN_OF_TIME})?|{_SPAN_OF_TIME}|[0-9]+W)",
    "email": rf"(?=[^@]{{1,64}}@.{{1,189}}$){_WORD}(?:\.{_WORD})*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "uri-template": rf"(?:[A-Za-z0-9!#$&()*+,./:;=?@_~-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "regex": _expression(3),
}
_ASCII_KIN = {"iri": "uri", "iri-reference": "uri-reference", "idn-email": "email", "idn-hostname": "hostname"}


def regex_for(name: str) -> Regex | None:
    """None for a format from outside the standard."""
    name = _ASCII_KIN.get(name, name)
    return _compiled(name) if name in _PATTERNS else None


@cache
def _compiled(name: str) -> Regex:
    return read_pattern(f"^(?:{_PATTERNS[name]})$", Budget(1_000_000))
