"""JSON that a client has begun for the model, in whatever spacing it likes."""

import re

_BEGINNING = re.compile(r"(?:\A|```(?:json)?)\s*(?=[{\[])")
_PIECE = re.compile(r'"(?:[^"\\]|\\.?)*+"?|(?P<mark>[,:])\s*+|(?P<space>\s++)', re.DOTALL)


def begun_json_in(message: str) -> str | None:
    """The object or array that a message begins or has in an open fence, in the spacing of our grammars."""
    found = _BEGINNING.search(message)
    if found is None or "```" in _PIECE.sub("", message[found.end() :]):
        return None
    text = message[found.end() :]

    def respaced(piece: re.Match[str]) -> str:
        is_last = piece.end() == len(text)
        if piece["mark"]:  # at the very end, the model may still write the space itself
            return piece["mark"] if is_last and len(piece[0]) == 1 else piece["mark"] + " "
        ends_a_word = piece["space"] and is_last and text[piece.start() - 1].isalnum()  # more digits would be invalid
        return piece[0] if ends_a_word or not piece["space"] else ""

    return _PIECE.sub(respaced, text)
