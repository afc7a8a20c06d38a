"""The names of weight files: which are parts of one model, and which of a repository's GGUF files to take."""

import re
from collections.abc import Iterable

PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.(?:gguf|safetensors)$)", re.IGNORECASE)  # as in model-00002-of-00003.gguf
# As in llama.cpp, the case counts: a model that has its MTP head inside is often called Model-MTP-Q8_0.
_COMPANIONS = re.compile(r"(?i:mmproj)|mtp-|eagle3-|dflash-|dspark-")
_QUANT = re.compile(r"q\d_|f16|fp4", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)+|BF16|F16|F32|[A-Z]{2}FP4(?:_MOE)?)(?![a-z0-9])", re.IGNORECASE
)
_PROJECTOR_TYPES = ("f16", "bf16", "q8_0", "f32")  # our own 8 bits, made from 16, are closer than a file's
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")


def count_parts(name: str) -> int:
    found = PART.search(name)
    return max(int(found[1]), 1) if found else 1


def all_parts(name: str) -> list[str]:
    """The files of the model that this one is, or is a part of."""
    count = count_parts(name)
    return [PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def quant_in(name: str) -> str:
    """The quantization that a GGUF file's name states, such as Q4_K_M. Empty if it states none."""
    found = _TAG.findall(name.rpartition("/")[2])
    return str(found[-1]).upper() if found else ""


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each model, in order. Draft heads, projectors and importance matrices are no models."""
    files = {name: name.rpartition("/")[2] for name in _first_parts(names)}
    models = [name for name, file in files.items() if not _COMPANIONS.search(file)]
    plain = [name for name in models if "imatrix" not in files[name].lower()]
    # llama.cpp stops there, but a name such as Model-Q4_K_M-imatrix is that of a model made with one.
    return plain + [name for name in models if name not in plain and _QUANT.search(files[name])]


def choose_gguf(names: Iterable[str], quant: str | None, accepts_mtp: bool = False) -> list[str]:
    """The first files of the model that llama.cpp would take: one, or more if it is there both whole and split.

    `quant` may also be a whole name. With none, it is Q4_K_M, or else Q8_0, or else the first there is.
    """
    firsts = _first_parts(names)
    models = gguf_models(firsts) + [name for name in firsts if accepts_mtp and "mtp-" in name]
    named = [name for name in firsts if quant and PART.sub("", name.rpartition("/")[2]) == PART.sub("", quant)]
    tags = [re.escape(tag) for tag in ([quant.removesuffix(".gguf")] if quant else _USUAL_QUANTS)]
    # llama.cpp has only the second pattern, by which F16 finds BF16 first.
    patterns = [pattern for tag in tags for pattern in (rf"(?<![a-z0-9]){tag}[.-]", rf"{tag}[.-]")]
    tagged = (name for pattern in patterns for name in models if re.search(pattern, name, re.IGNORECASE))
    chosen = next(iter(named), None) or next(tagged, None if quant else next(iter(models), None))
    return [name for name in firsts if chosen and PART.sub("", name) == PART.sub("", chosen)]


def projectors_for(model: str, names: Iterable[str]) -> list[str]:
    """The mmproj files, the likeliest first: by the words that each shares with the model's name, then by type."""

    def rank(name: str) -> tuple[int, int, str]:
        words = _words(name.rpartition("/")[2])
        kind = min(
            (_PROJECTOR_TYPES.index(word) for word in words & set(_PROJECTOR_TYPES)), default=len(_PROJECTOR_TYPES)
        )
        return -len((words & _words(model)) - set(_PROJECTOR_TYPES)), kind, name

    return sorted((name for name in _first_parts(names) if "mmproj" in name.rpartition("/")[2].lower()), key=rank)


def _words(name: str) -> set[str]:
    return set(re.findall(r"q8_0|[a-z\d]+", name.lower()))


def _first_parts(names: Iterable[str]) -> list[str]:
    return sorted({PART.sub(r"-00001-of-\1", name) for name in names if name.endswith(".gguf")})
