"""Checks a request and does its slow preparation, on the caller's thread. Whatever can be refused is refused here."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from tokenloom import cancellation
from tokenloom._kernels import LogitKernels
from tokenloom.backends.native import choose_instruction_set
from tokenloom.backends.protocol import Traits
from tokenloom.chat.renderer import Chat
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.processors import ProcessorContext, ProcessorKind, Processors
from tokenloom.decoding.rules import TokenRules
from tokenloom.decoding.sampler import GREEDY_BELOW
from tokenloom.engine.params import EncodedPrompt, GenerationParams
from tokenloom.engine.request import Request
from tokenloom.options import Options
from tokenloom.serving import validation
from tokenloom.serving.constraint_builder import BuiltConstraints, ConstraintBuilder
from tokenloom.serving.constructor_slots import ConstructorSlots
from tokenloom.serving.images import ImageProcessor
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.serving.prompt_builder import PromptBuilder
from tokenloom.serving.resume_points import ResumePoints
from tokenloom.serving.settings import EngineSettings
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prepared:
    """A request that is ready for `Engine.submit`."""

    request: Request
    ignored: tuple[str, ...]  # the fields and keywords that have no effect on it
    prompt_tokens: int  # in the first prompt


class InputProcessor:
    """Any thread may use it. The cheap checks come first, and the slow work stops if the caller is abandoned."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: Chat | None,
        images: ImageProcessor,
        traits: Traits,
        settings: EngineSettings,
        processors: Mapping[str, ProcessorKind],
        defaults: Options,
    ) -> None:
        self.prompts = PromptBuilder(tokenizer, chat, images, traits.context, settings.max_messages)
        self.constructor_slots = ConstructorSlots(settings.watchdog_seconds)
        compiler = GrammarCompiler(tokenizer, settings.max_grammar_size, settings.max_grammar_seconds)
        self._constraints = ConstraintBuilder(tokenizer, chat, compiler)
        self._resume_points = ResumePoints(tokenizer, chat, images) if traits.cache.needs_checkpoints else None
        self._kernels = LogitKernels.on(choose_instruction_set(settings.kernels))
        self._tokenizer = tokenizer
        self._chat = chat
        self._traits = traits
        self._settings = settings
        self._processors = processors
        self._defaults = defaults

    def prepare(
        self, inputs: Sequence[Conversation | RawPrompt], options: Options, owner: Hashable = None, lora_id: int = 0
    ) -> Prepared:
        """The inputs are all of one kind, and have passed `check_limits`.

        `owner` is whose prefix cache and fair share the request uses.
        """
        chat = self._chat if isinstance(inputs[0], Conversation) else None
        built = []
        for item in inputs:
            cancellation.check()
            built.append(self.prompts.build(item, options, owner))
        ignored = validation.unusable_options(options, self._defaults, chat)
        ignored += [name for each in built if each.shown for name in each.shown.ignored]
        if options.prediction and not self._may_speculate(options):
            ignored.append("prediction")
        caps = validation.answer_caps(
            options, [len(each.tokens) for each in built], self._traits.context, self._settings
        )

        # Prompts share their parameters, unless they leave the answer in different states.
        keys = [
            (each.start, each.begun, cap if options.close_json else 0) for each, cap in zip(built, caps, strict=True)
        ]
        counts = Counter(keys)
        params: dict[Hashable, GenerationParams] = {}
        prompts = []
        num_echoed = 0
        for item, each, cap, key in zip(inputs, built, caps, keys, strict=True):
            cancellation.check()
            if key not in params:
                num_at_once = min(counts[key] * options.n, self._settings.max_num_seqs)
                constraints = self._constraints.build(options, each, cap, num_at_once)
                params[key] = self._params(options, constraints, owner, lora_id)
                ignored += constraints.ignored
            text = self.prompts.text_of(item, each.tokens) if options.echo else ""
            num_echoed += len(text) * options.n
            validation.check_echo(num_echoed)
            offsets = None if options.prompt_alternatives is None else self.prompts.offsets_of(item, each.tokens)
            checkpoints = self._resume_points.find(each, options) if self._resume_points else {}
            prompts.append(EncodedPrompt(params[key], each.tokens, cap, text, offsets, checkpoints, each.images))
        guard = self.constructor_slots.take if options.logits_processors else nullcontext
        request = Request(prompts, self._settings.max_num_seqs, guard)
        return Prepared(request, tuple(dict.fromkeys(ignored)), len(built[0].tokens))

    def _params(self, options: Options, built: BuiltConstraints, owner: Hashable, lora_id: int) -> GenerationParams:
        speculation = self._may_speculate(options)
        prediction = options.prediction if speculation else None
        return GenerationParams(
            options=options,
            tokenizer=self._tokenizer,
            kernels=self._kernels,
            rules=TokenRules(options, self._tokenizer, built.constraints[0].grammar is not None, built.layout.banned),
            layout=built.layout,
            constraints=built.constraints,
            make_processors=partial(self._make_processors, options),
            prediction=self._tokenizer.encode_start(prediction or "", self._traits.context),
            owner=owner,
            lora_id=lora_id,
            speculation=speculation,
            shares_prefixes=self._settings.share_prefix_cache,
        )

    def _make_processors(self, options: Options, prompt_length: int) -> Processors:
        tokenizer = self._tokenizer
        context = ProcessorContext(
            prompt_length, tokenizer.vocabulary.size, tokenizer.end_tokens, tokenizer.encode_fragment, tokenizer.decode
        )
        return Processors(options.logits_processors, self._processors, context)

    def _may_speculate(self, options: Options) -> bool:
        """Where a step's shape changes the bits, drafts could change an answer that is meant to repeat."""
        if not self._settings.speculation or not self._traits.supports_rollback:
            return False
        should_repeat = options.seed is not None or options.temperature < GREEDY_BELOW or options.top_k == 1
        return self._traits.invariant or not should_repeat
