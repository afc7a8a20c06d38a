"""`tokenloom chat`."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Annotated

import httpx2

from tokenloom.api.in_process import local_client
from tokenloom.api.settings import ServerSettings
from tokenloom.cli.flags import Command, SettingSources
from tokenloom.cli.local import loaded_registry
from tokenloom.cli.remote import RemoteSettings, UnreachableError
from tokenloom.cli.tables import harmless
from tokenloom.cli.terminal.commands import COMMANDS, Leave, run_line
from tokenloom.cli.terminal.conversation import Conversation
from tokenloom.cli.terminal.editor import line_reader
from tokenloom.errors import SetupError, TokenloomError
from tokenloom.logs import set_up_logging
from tokenloom.serving.catalog import listing_for
from tokenloom.serving.settings import Also, EngineSettings, flag_of

_CANNOT_CHAT = "{} cannot chat; `tokenloom serve` serves its embeddings or scores"


class _ChatSettings(RemoteSettings):
    system: Annotated[str | None, Also("--system-prompt", "-sys")] = None
    """A system message."""
    think: bool = True
    """--no-think asks the model not to think. Default: as the model likes."""
    history: bool = True
    """Keep what is typed in a file, for the up arrow in later chats."""


_CHAT = Command(
    "chat",
    "[MODEL] [flags]",
    [
        "Talks to a model. It loads MODEL itself, unless --url or --port names a running server. With no MODEL, it"
        " looks for a server on this machine. In the chat, /help lists the commands.",
        "  tokenloom chat HuggingFaceTB/SmolLM2-360M-Instruct\n  tokenloom chat --url http://host:8000 --api-key KEY",
    ],
    [_ChatSettings, EngineSettings],
    hidden_groups={"Limits", "Several models"},
)


def run(arguments: Sequence[str]) -> int:
    sources = SettingSources(_CHAT, arguments)
    settings = sources.build(_ChatSettings)
    set_up_logging("warning", as_json=False)
    models = sources.models()
    sources.tell_of_idle_flags()
    attaches = not models or bool(settings.url) or sources.is_flag("port")
    with asyncio.Runner() as runner, ExitStack() as stack:
        if attaches:
            _name_idle(sources)
            conversation = Conversation(settings.client(), sources.shared().defaults)
        else:
            conversation = Conversation(_load(models[0], stack), {})
        stack.callback(lambda: runner.run(conversation.client.aclose()))
        try:
            runner.run(conversation.choose_model(models[0].name if models else None))
        except UnreachableError as error:
            advice = "" if models or settings.url else "; name a model to load it here, as `tokenloom list` shows it"
            raise SetupError(f"{error}{advice}") from None
        conversation.system = settings.system or ""
        if sources.has("think"):
            conversation.options["enable_thinking"] = settings.think
        if sys.stdin.isatty():
            print(
                f"Talking to {harmless(conversation.model)}. /help lists the commands; Ctrl-D leaves.", file=sys.stderr
            )
        return _talk(conversation, runner, line_reader(COMMANDS, settings.history))


def _load(model: EngineSettings, stack: ExitStack) -> httpx2.AsyncClient:
    if listing_for(model).task not in (None, "generate"):
        raise SetupError(_CANNOT_CHAT.format(model.model))
    registry = stack.enter_context(loaded_registry(model))
    if registry.directory[model.name].task != "generate":
        raise SetupError(_CANNOT_CHAT.format(model.model))
    return local_client(registry, ServerSettings(max_body_size=1 << 30))


def _name_idle(sources: SettingSources) -> None:
    idle = [name for name in EngineSettings.model_fields if sources.is_flag(name) and name not in ("model", "defaults")]
    if idle:
        flags = " ".join(map(flag_of, idle))
        print(f"These flags have no effect on a running server: {flags}", file=sys.stderr)


def _talk(conversation: Conversation, runner: asyncio.Runner, read_line: Callable[[], str]) -> int:
    """Behind a pipe, nobody may be reading the errors, so there they decide the exit status."""
    has_failed = False
    while True:
        try:
            runner.run(run_line(conversation, read_line()))
        except (EOFError, Leave):
            return int(has_failed and not sys.stdin.isatty())
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        except TokenloomError as error:
            has_failed = True
            print(harmless(str(error)), file=sys.stderr)
