"""What a listed model can do, in Ollama's words."""

from tokenloom.chat.families import THINKING
from tokenloom.serving.model import Model
from tokenloom.serving.residence import Residence
from tokenloom.text.infill import fill_in_the_middle

_SIGNS_OF_THINKING = ("enable_thinking", "reasoning_effort", *(style.closing for style in THINKING.values()))


def capabilities(entry: Residence) -> list[str]:
    """Until it is loaded, this goes by its files. Any model that chats has tools, if only through the fallback."""
    if entry.task in ("embed", "rerank"):
        return ["embedding" if entry.task == "embed" else "rerank"]
    model, settings, stored = entry.model, entry.listing.settings, entry.listing.stored
    if isinstance(model, Model):
        can = {
            "tools": model.chat is not None,
            "thinking": model.chat is not None and model.chat.reply.thinking is not None,
            "vision": model.prompts.images.sees,
            "insert": fill_in_the_middle(model.tokenizer, "", "") is not None,
        }
    else:
        template = settings.chat_template or (stored.description.chat_template if stored else "")
        can = {
            "tools": bool(template) or stored is None or stored.source == "ollama",
            "thinking": any(sign in template for sign in _SIGNS_OF_THINKING),
            "vision": settings.vision and bool(settings.mmproj or (stored and stored.sees)),
        }
    return ["completion", *(name for name, is_able in can.items() if is_able)]
