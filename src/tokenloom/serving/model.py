"""A loaded model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenloom.chat.renderer import Chat
from tokenloom.engine.loop import Engine
from tokenloom.options import Options
from tokenloom.serving.input_processor import InputProcessor, Prepared
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.serving.prompt_builder import PromptBuilder
from tokenloom.serving.settings import EngineSettings
from tokenloom.serving.validation import check_limits
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    """All that a route or `LLM` needs of a model. Any thread may use it, and its owner has to `close` it."""

    name: str
    settings: EngineSettings
    context: int
    tokenizer: Tokenizer
    chat: Chat | None  # None if it has no chat template
    defaults: Mapping[str, Any]  # options, by their own names
    fingerprint: str
    input_processor: InputProcessor
    engine: Engine
    lora_id: int = 0  # which of the settings' adapters this is, from 1

    @property
    def prompts(self) -> PromptBuilder:
        return self.input_processor.prompts

    @property
    def is_stalled(self) -> bool:
        """Whether a thread is stuck in its engine, or in making a logits processor for it."""
        return self.engine.is_stalled or self.input_processor.constructor_slots.is_stalled

    def variant(self, name: str) -> "Model":
        """Itself, or itself under one of its LoRA adapters."""
        loras = list(self.settings.loras)
        return replace(self, name=name, lora_id=loras.index(name) + 1) if name in loras else self

    def prepare(self, inputs: Sequence[Conversation | RawPrompt], options: Options, owner: Hashable = None) -> Prepared:
        """It may take seconds, so never call it on an event loop. A full queue is reported before that work."""
        check_limits(options, len(inputs), self.settings)
        self.engine.check_capacity(len(inputs) * options.n)
        return self.input_processor.prepare(inputs, options, owner, self.lora_id)

    def close(self, seconds: float | None = None) -> None:
        """Ends its open requests with an error, and waits up to `seconds` for its weights and cache to be freed."""
        self.engine.stop(seconds)
