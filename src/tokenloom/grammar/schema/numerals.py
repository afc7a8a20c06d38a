"""The texts that spell a set of numbers."""

import json
import math
from dataclasses import dataclass
from fractions import Fraction

from llguidance import LLMatcher

from tokenloom.grammar import regex
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.shapes import Bound, Number, exact

LARGEST = 10**40  # a bound that is further out is brought in to here
_ZERO = Fraction(0)
_PLACES = 20  # after the point, in a number that has a bound
_LARGEST_STEP = 100_000
_EXACT_IN_A_FLOAT = 2**53


def _digits(low: int, high: int) -> Regex:
    return regex.chars(((ord("0") + low, ord("0") + high),)) if low <= high else regex.NO_TEXT


_DIGIT = _digits(0, 9)
_MINUS = regex.text("-")
_POINT = regex.text(".")


def _whole_part(most_digits: int | None = None) -> Regex:
    later = regex.repeat(_DIGIT, 0, None if most_digits is None else most_digits - 1)
    return regex.either(_digits(0, 0), regex.sequence(_digits(1, 9), later))


def _fraction(most_places: int | None = None) -> Regex:
    return regex.sequence(_POINT, regex.repeat(_DIGIT, 1, most_places))


# A third digit in the exponent could overflow a float.
_EXPONENT = regex.sequence(regex.one_of("eE"), regex.optional(regex.one_of("+-")), regex.repeat(_DIGIT, 1, 2))
FINITE_NUMERAL = regex.sequence(
    regex.optional(_MINUS), _whole_part(), regex.optional(_fraction()), regex.optional(_EXPONENT)
)
# Fifteen digits survive a float, so no parser rounds this to an integer.
_NEVER_WHOLE = regex.sequence(_whole_part(9), _POINT, regex.repeat(_DIGIT, 0, 5), _digits(1, 9))


class UnwritableStep(Exception):
    """The multiples of this step are beyond llguidance."""


@dataclass(frozen=True)
class Numerals:
    """A regex; or a schema for llguidance, which alone can check a remainder."""

    text: Regex | str
    smallest: int | float


def numerals_for(number: Number) -> Numerals | None:
    """None if no number fits. It raises UnwritableStep."""
    if number.is_free:
        return Numerals(FINITE_NUMERAL, 0)
    step = number.step or Fraction(1, 10 ** (6 if number.is_fractional else _PLACES))
    low = _first_multiple(number.low, step)
    high = _first_multiple(number.high and Bound(-number.high.value, number.high.is_exclusive), step)
    high = None if high is None else -high
    if low is not None and high is not None and low > high:
        return None
    smallest = _smallest(low, high, step, number.is_fractional)
    if smallest is None:
        return None
    places = len(str(step.denominator)) - 1
    if number.is_fractional:
        unsigned = _NEVER_WHOLE
    elif step == 1:
        unsigned = _whole_part()
    elif step == Fraction(1, 10**places) and places <= _PLACES:
        unsigned = _with_fraction(_fraction(places))
    elif step.numerator == 1 and 1000 % step.denominator == 0:  # such as 0.25, which llguidance would not let be 0.5
        digits = (f"{part * 1000 // step.denominator:03}".rstrip("0") or "0" for part in range(step.denominator))
        unsigned = _with_fraction(regex.sequence(_POINT, regex.one_of(digits), regex.repeat(_digits(0, 0), 0, 2)))
    else:
        return Numerals(_multiples(low, high, step), smallest)
    positive = _between(unsigned, max(low or _ZERO, _ZERO), high, step)
    negative = _between(unsigned, max(-(high or _ZERO), step), None if low is None else -low, step)
    return Numerals(regex.either(positive, regex.sequence(_MINUS, negative)), smallest)


def _with_fraction(fraction: Regex) -> Regex:
    """A long integer is read exactly, but with a fraction it would be rounded, perhaps past a bound."""
    return regex.either(_whole_part(), regex.sequence(_whole_part(15), fraction))


def _first_multiple(low: Bound | None, step: Fraction) -> Fraction | None:
    if low is None:
        return None
    value = max(low.value, Fraction(-LARGEST))
    if low.is_exclusive and step.denominator > 1:  # it has to be past the bound even after rounding to a float
        value = exact(math.nextafter(value, math.inf))
    first = math.ceil(value / step) * step
    return first + step if low.is_exclusive and first == low.value else first


def _smallest(low: Fraction | None, high: Fraction | None, step: Fraction, is_fractional: bool) -> int | float | None:
    """A number that is short to write: the one nearest to zero, on the coarsest grid that has one."""
    sign, nearest, furthest = (1, low or 0, high) if high is None or high >= 0 else (-1, -high, low and -low)
    for places in range(_PLACES + 1):
        grid = Number(step=step).within(Number(step=Fraction(1, 10**places))).step or step
        value = math.ceil(max(nearest, 0) / grid) * grid
        if is_fractional and value.denominator == 1:
            value += grid
        if (furthest is None or value <= furthest) and not (is_fractional and value.denominator == 1):
            return int(sign * value) if value.denominator == 1 else float(sign * value)
    return _smallest(low, -step, step, True) if is_fractional and sign == 1 and (low is None or low < 0) else None


def _between(numerals: Regex, low: Fraction, high: Fraction | None, step: Fraction) -> Regex:
    """Those of these unsigned numerals, all of them multiples of the step, that are in the range."""
    if high is not None and high < low:
        return regex.NO_TEXT
    too_low = _up_to(low - step) if low else regex.NO_TEXT
    return regex.both(numerals, regex.ANY_TEXT if high is None else _up_to(high), regex.anything_but(too_low))


def _up_to(bound: Fraction) -> Regex:
    """Compares digit by digit. It is built from the last digit back."""
    whole, fraction = divmod(int(bound * 10**_PLACES), 10**_PLACES)
    any_fraction = regex.optional(_fraction())
    rest = regex.repeat(_digits(0, 0))
    for digit in map(int, reversed(f"{fraction:0{_PLACES}}".rstrip("0"))):
        lower = regex.sequence(_digits(0, digit - 1), regex.repeat(_DIGIT))
        rest = regex.optional(regex.either(lower, regex.sequence(_digits(digit, digit), rest)))
    rest = regex.optional(regex.sequence(_POINT, rest))
    for num_after, digit in enumerate(map(int, reversed(str(whole)))):
        lower = regex.sequence(_digits(0, digit - 1), regex.repeat(_DIGIT, num_after, num_after), any_fraction)
        rest = regex.either(lower, regex.sequence(_digits(digit, digit), rest))
    shorter = regex.sequence(regex.repeat(_DIGIT, 1, len(str(whole)) - 1), any_fraction)
    return regex.either(shorter, rest)


def _multiples(low: Fraction | None, high: Fraction | None, step: Fraction) -> str:
    # llguidance has a state for each remainder of the step's digits, and may visit them all with no limit on its time.
    digits = next((scaled for places in range(_PLACES) if (scaled := step * 10**places).denominator == 1), math.inf)
    if digits > _LARGEST_STEP:
        raise UnwritableStep
    limit = _EXACT_IN_A_FLOAT // step.denominator
    schema: dict[str, object] = {"type": "integer" if step.denominator == 1 else "number"}
    for key, value in (("multipleOf", step), ("minimum", low), ("maximum", high)):
        if value is not None:
            value = min(max(value, Fraction(-limit)), Fraction(limit))
            schema[key] = int(value) if value.denominator == 1 else float(value)
    is_too_far = (low or 0) > limit or (high or 0) < -limit
    if is_too_far or LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]})):
        raise UnwritableStep
    return json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
