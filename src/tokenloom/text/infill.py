"""Prompts that ask a code model to fill in the middle."""

from tokenloom.text.tokenizer import Tokenizer

# The tokens before the prefix, before the suffix, and before the middle.
_STYLES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
)
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<file_sep>", "<|file_separator|>", "\u2581<EOT>")


def fill_in_the_middle(tokenizer: Tokenizer, prefix: str, suffix: str) -> tuple[list[int], list[int]] | None:
    """The prompt, and the tokens that end the middle. None if the model has no such tokens."""

    def ids(texts: tuple[str, ...]) -> list[int]:
        return [token for token in map(tokenizer.id_of, texts) if token is not None]

    start = tokenizer.encode("")
    before = tokenizer.encode_fragment(prefix)
    after = tokenizer.encode_fragment(suffix)
    for marks in map(ids, _STYLES):
        if len(marks) == 3:
            return [*start, marks[0], *before, marks[1], *after, marks[2]], ids(_ENDS)
    if len(marks := ids(("[SUFFIX]", "[PREFIX]"))) == 2:  # Codestral puts the suffix first
        return [*start, marks[0], *after, marks[1], *before], []
    return None
