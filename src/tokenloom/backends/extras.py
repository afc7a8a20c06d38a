"""Optional libraries: whether they are there, in a version that we know to work."""

import re
from importlib import metadata

from tokenloom.errors import SetupError

# For each extra, its libraries: the lowest version, and the first that is too new. pyproject.toml says the same.
SUPPORTED = {
    "torch": {"torch": ("2.6", "3"), "transformers": ("5.27", "5.40")},
    "embeddings": {"sentence-transformers": ("5", "7")},
    "ray": {"ray": ("2.50", "3")},
    "llamacpp": {"llama-cpp-python": ("0.3.36", "0.3.37")},  # its C structs change from release to release
}


def require_extra(extra: str, purpose: str) -> None:
    install = f"pip install 'tokenloom[{extra}]'"
    for library, (lowest, beyond) in SUPPORTED[extra].items():
        try:
            version = metadata.version(library)
        except metadata.PackageNotFoundError:
            raise SetupError(f"{purpose} needs {library}: {install}") from None
        if not _numbers(lowest) <= _numbers(version) < _numbers(beyond):
            raise SetupError(f"{purpose} needs {library}>={lowest},<{beyond}, not {version}: {install}")


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version.partition("+")[0])[:3]]
