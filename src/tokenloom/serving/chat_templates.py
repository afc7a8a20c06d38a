"""A model's chat templates: its own, or what --chat-template gives in their place."""

import logging
import os
import re
from pathlib import Path

from tokenloom.chat.template import Template
from tokenloom.errors import SetupError
from tokenloom.files import read_text
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.locate import hub_templates, is_hub_address
from tokenloom.serving.settings import EngineSettings

log = logging.getLogger(__name__)

# llama-server knows dozens of templates by name. This is the one that people give to a model that has none.
_BY_NAME = {
    "chatml": (
        "{%- for message in messages %}"
        "{{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{%- endfor %}"
        "{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"
    )
}


def chat_templates(settings: EngineSettings, checkpoint: Checkpoint) -> dict[str, Template]:
    """Empty if there is none. Otherwise it has "default", and perhaps "tool_use"."""
    given = settings.chat_template
    sources = checkpoint.chat_templates if given is None else _given_templates(given)
    if "default" not in sources:
        return {}
    limits = (settings.max_template_seconds, settings.max_template_output)
    return {
        name: Template(checkpoint.template_prelude + sources[name], *limits)
        for name in ("default", "tool_use")
        if name in sources
    }


def check_template_exists(given: str | None) -> None:
    if given is None or "{" in given or given in _BY_NAME or is_hub_address(given):
        return
    if not os.path.exists(os.path.expanduser(given)):
        kinds = f"a Jinja file, hf.co/OWNER/NAME or {', '.join(_BY_NAME)}"
        raise SetupError(f"--chat-template: there is no file {given}; it takes {kinds}")


def _given_templates(given: str) -> dict[str, str]:
    is_file = os.path.exists(os.path.expanduser(given))
    if not is_file and (published := hub_templates(given)):
        return published
    if not is_file and given in _BY_NAME:
        return {"default": _BY_NAME[given]}
    source = read_text(Path(given).expanduser()) if is_file or "{" not in given else given
    if "messages" not in source:
        raise SetupError("--chat-template is not a chat template: it never uses `messages`")
    if re.search(r"(%}[ \t]+$)|(\n\s+\Z)", source, re.MULTILINE):
        log.warning("--chat-template has spaces after a tag or blank lines at its end, which may go into prompts")
    return {"default": source}
