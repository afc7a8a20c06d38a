"""The names of a GGUF model that is split into parts, such as model-00002-of-00003.gguf."""

import re

PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def count_parts(name: str) -> int:
    found = PART.search(name)
    return max(int(found[1]), 1) if found else 1
