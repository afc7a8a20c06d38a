"""A tokenizer.json made from a GGUF file's metadata, which tokenizes as libllama does."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenloom.errors import SetupError

_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    """A capital starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "lfm2")
_GLM = ("glm4", "glm5")
# How byte-level BPE splits its text first, by the name that a file gives it.
_SPLITS = {
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo", "granite-docling"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*_LLAMA3, *_GLM, "chatglm-bpe", "dbrx", "smaug-bpe"), (_words("{1,3}"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), (_words(""),)),
    **dict.fromkeys(("gpt-4o", "llama4"), (_cased_words("{1,3}", f"{_SUFFIX}?"),)),
    "qwen35": (_words("", r"\p{L}\p{M}"),),
    "tekken": (_cased_words(""),),
}
_START_WITH_BOS = (*_LLAMA3, "tekken")  # unless the file says otherwise
_WHOLE_WORDS_FIRST = (*_START_WITH_BOS, *_GLM)
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Tokens that end a turn. A file names at most three, and may have typed them as ordinary text.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>"),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "<｜end▁of▁sentence｜>", "[EOT]", "[EOS]"),
)
_MARKED_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


class GgufVocabulary:
    """A file's `tokenizer.ggml` keys. `foreign_kind` names the tokenizer if only libllama can run it."""

    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self._name = name
        self._is_phi3 = metadata.get("general.architecture") == "phi3"
        self._own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._tokens: list[str] = self._list("tokens", str)
        if not self._tokens:
            raise SetupError(f"{name} has no tokenizer in it")
        self._kind = str(self._own.get("model"))
        self._split = str(self._own.get("pre"))
        is_ours = self._kind in ("llama", "gemma4") or (self._kind == "gpt2" and self._split in _SPLITS)
        self.foreign_kind = "" if is_ours else f"{self._kind}/{self._split}"

    def named_tokens(self) -> dict[str, str]:
        return {ours: self._tokens[token] for ours, theirs in _NAMED.items() if (token := self._id(theirs)) is not None}

    def end_tokens(self) -> tuple[int, ...]:
        ends = [token for name in ("eos", "eot", "eom") if (token := self._id(name)) is not None]
        ends += [token for token in self._list("eos_token_ids", int) if 0 <= token < len(self._tokens)]  # Ollama's
        usual = {text: token for token, text in enumerate(self._tokens) if text in _ENDS}
        if "<|return|>" in usual and "<|call|>" in usual:  # in gpt-oss, <|end|> ends only one message of a turn
            usual.pop("<|end|>", None)
        return (*ends, *usual.values())

    def tokenizer_json(self) -> str:
        vocab: dict[str, int] = {}
        for token, text in enumerate(self._tokens):
            vocab[text if text and text not in vocab else f"[unused {token}]"] = token
        make_spec = {"llama": self._sentencepiece, "gemma4": self._character_level}.get(self._kind, self._byte_level)
        spec = make_spec(vocab)
        types = dict(enumerate(self._list("token_type", int))) | dict.fromkeys(self.end_tokens(), _CONTROL)
        spec["added_tokens"] = [
            {
                "id": token,
                "content": text,
                "special": types[token] != _USER_DEFINED,
                "rstrip": self._is_phi3 and self._kind == "llama" and text not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
            }
            for text, token in vocab.items()
            if types.get(token) in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
        bos = self._id("bos")
        if bos is not None and self._starts_with_bos():
            single = [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
            special = {"bos": {"id": "bos", "ids": [bos], "tokens": [self._tokens[bos]]}}
            spec["post_processor"] = {
                "type": "TemplateProcessing",
                "single": single,
                "pair": single,
                "special_tokens": special,
            }
        return msgspec.json.encode({"version": "1.0", **spec}).decode()

    def _starts_with_bos(self) -> bool:
        if self._kind == "gemma4":  # the first files said no, and the model talks nonsense without it
            return True
        return bool(self._own.get("add_bos_token", self._kind == "llama" or self._split in _START_WITH_BOS))

    def _merges(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        listed = [] if self.foreign_kind else self._list("merges", str)
        pairs = ((merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in listed)
        return [pair for pair in pairs if pair[0] in vocab and pair[1] in vocab and pair[0] + pair[1] in vocab]

    def _character_level(self, vocab: dict[str, int]) -> dict[str, Any]:
        """Gemma 4: BPE on the text's own characters, not split into words first."""
        model = {"type": "BPE", "vocab": vocab, "merges": self._merges(vocab), "byte_fallback": True}
        return {"model": model, "normalizer": _MARKED_SPACES}

    def _byte_level(self, vocab: dict[str, int]) -> dict[str, Any]:
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in _SPLITS.get(self._split, ())
        ]
        return {
            "model": {
                "type": "BPE",
                "vocab": vocab,
                "merges": self._merges(vocab),
                "ignore_merges": self._split in _WHOLE_WORDS_FIRST,
            },
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
            "decoder": _BYTE_LEVEL,
        }

    def _sentencepiece(self, vocab: dict[str, int]) -> dict[str, Any]:
        """SentencePiece joins the neighbours that make the best-scoring piece: BPE, with merges in that order."""
        scores = self._list("scores", float)
        ranked = sorted(vocab, key=lambda text: -scores[vocab[text]] if vocab[text] < len(scores) else 0)
        merges = [
            (text[:cut], text[cut:])
            for text in ranked
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in vocab and text[cut:] in vocab
        ]
        prefix = [{"type": "Prepend", "prepend": "▁"}] if self._own.get("add_space_prefix", True) else []
        return {
            "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
            "normalizer": {"type": "Sequence", "normalizers": [*prefix, _MARKED_SPACES]},
        }

    def _list(self, key: str, kind: type) -> list[Any]:
        values = self._own.get(key, [])
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise SetupError(f"{self._name} is corrupt: tokenizer.ggml.{key} has the wrong type")
        return values

    def _id(self, name: str) -> int | None:
        token = self._own.get(f"{name}_token_id")
        return token if type(token) is int and 0 <= token < len(self._tokens) else None
