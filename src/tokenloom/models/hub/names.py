"""The ways in which people name a model on the hub."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from tokenloom.errors import SetupError

_HOST = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/|hf://", re.IGNORECASE)
_ID = r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<quant>[\w.+-]+))?"
_PAGE = r"(?:/(?P<kind>tree|blob|resolve|raw)/(?P<revision>refs/\w+/[^/]+|[^/]+)(?:/(?P<path>.+?))?)?/?"
_URI = r"(?P<kind>)(?:@(?P<revision>[^/]+))?(?:/(?P<path>.+?))?/?"  # what follows the id after hf://


@dataclass(frozen=True)
class HubName:
    """A repository, and what is wanted of it."""

    repository: str
    revision: str | None = None
    quant: str | None = None
    file: str | None = None  # a GGUF file
    folder: str = ""  # in which to look; it ends with a slash, unless it is the top


def parse_hub_name(model: str, revision: str | None = None, file: str | None = None) -> HubName | None:
    """None if it cannot be one. A revision or a file that is given apart goes before one in a URL."""
    if file and not file.lower().endswith(".gguf"):
        raise SetupError(f"--hf-file takes a GGUF file, which {file} is not")
    host = _HOST.match(model)
    if host is None:
        found = re.fullmatch(_ID, model)
        if found is None or (found["quant"] is None and model.lower().endswith(".gguf")):
            return None
        path, is_file = file, False
    else:
        url = urlsplit(f"//host/{model[host.end() :]}")
        found = re.fullmatch(f"/{_ID}{_URI if host[0].lower() == 'hf://' else _PAGE}", url.path)
        if found is None:
            raise SetupError(f"{model} is not the address of a model on the hub, or of one of its files")
        shown = parse_qs(url.query).get("show_file_info", [None])[0]
        path = file or shown or unquote(found["path"] or "")
        is_file = bool(shown) or found["kind"] not in ("tree", "")
        revision = revision or unquote(found["revision"] or "") or None
    quant = None if found["quant"] == "latest" else found["quant"]  # Ollama's name for no tag
    if not path:
        return HubName(found["repository"], revision, quant)
    if path.lower().endswith(".gguf"):
        return HubName(found["repository"], revision, file=path)
    parts = PurePosixPath(path).parts[: -1 if is_file else None]  # any other file stands for its folder
    return HubName(found["repository"], revision, quant, folder="".join(f"{part}/" for part in parts))
