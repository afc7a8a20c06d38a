"""Real and tiny models, and transformers as the reference."""

import importlib.util
import math
import shutil
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from tokenloom.backends.native import NativeBackend
from tokenloom.backends.protocol import Capacity, Span, StateSpan
from tokenloom.backends.runtime import Cores
from tokenloom.chat.detection import detect_chat_format
from tokenloom.chat.renderer import Chat
from tokenloom.chat.template import Template
from tokenloom.models.architectures import build_graph
from tokenloom.models.locate import locate, open_checkpoint
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer_file import TokenizerFile

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = topics["execmodel"]
TINY = {
    "vocab_size": 300,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def checkpoint(model):
    return open_checkpoint(str(model))


def native(model, quantization="none", threads=None, **settings):
    return NativeBackend(build_graph(checkpoint(model)), Capacity(2048), quantization, Cores(threads), **settings)


def tokenizer_file_of(model):
    stored = checkpoint(model)
    return TokenizerFile(stored.tokenizer_json, stored.named_tokens, stored.end_tokens)


def tokenizer_of(model):
    return HfTokenizer(tokenizer_file_of(model), checkpoint(model).count("vocab_size"))


@cache
def format_of(source):
    """As it is found for the small model's tokens."""
    return detect_chat_format({"default": Template(source)}, _small_file())


def chat_with(source, tokenizer):
    return Chat(format_of(source), tokenizer)


@cache
def _small_file():
    return tokenizer_file_of(SMALL)


def chat_templates():
    """Real models' templates, from the trl package, which is never imported."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}


def chat_template(name):
    return chat_templates()[name].read_text()


def save_tiny(folder, kind="llama", dtype="float32", shard="1GB", wrapper=None, **config):
    """A model with random weights, biases and norms. Returns it in float32.

    `wrapper` is the config of a vision model to put it in. A setting of `...` is left out.
    """
    import torch
    import transformers

    torch.manual_seed(0)
    own = transformers.AutoConfig.for_model(kind, **{k: v for k, v in (TINY | config).items() if v is not ...})
    if wrapper is None:
        model = transformers.AutoModelForCausalLM.from_config(own)
    else:
        whole = transformers.AutoConfig.for_model(**wrapper, text_config=own)
        model = transformers.AutoModelForImageTextToText.from_config(whole)
    for name, values in model.state_dict().items():
        if values.ndim == 1 or name.endswith("_bias"):
            values += 0.2 * torch.randn_like(values)
        # As made, most heads forget within a token or two, and so test little.
        if name.endswith("A_log") and values.ndim == 1:
            values -= torch.linspace(7, 0, len(values))
        if kind.startswith("gemma4") and name.endswith("k_norm.weight"):
            values *= 0.15  # as in the real models, where this stands in for the scale of the scores
        if name.endswith("conv1d.weight"):
            values.normal_(0, 0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(SMALL) / name, folder / name)
    return reference(folder, "AutoModelForImageTextToText" if wrapper else "AutoModelForCausalLM")


def reference(model, loader="AutoModelForCausalLM"):
    import torch
    import transformers

    load = getattr(transformers, loader).from_pretrained
    return load(locate(str(model)), dtype=torch.float32, attn_implementation="eager").eval()


def reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def logits_of(backend, tokens, chunk=10**6, first_page=0):
    """Every row's logits, from one sequence fed in chunks."""
    pages = list(range(first_page, first_page - (-len(tokens) // backend.traits.cache.page_tokens)))
    rows = []
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        state = StateSpan(0, start, start + len(part))
        rows.append(backend.forward([Span(part, start, pages, len(part), 0, pages, state)]).logits(0, len(part)).copy())
    return np.concatenate(rows)


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def log_softmax(logits):
    logits = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def mean_kl(expected, got):
    expected, got = log_softmax(expected), log_softmax(got)
    return float((np.exp(expected) * (expected - got)).sum(-1).mean())


def always_draft(engine):
    """Makes a model draft whatever this machine's speed, and has its drafter count the guesses."""
    drafter = engine._drafter
    engine._cost_model.min_accept_prob = lambda rows: 0.02
    engine._cost_model.step_seconds = lambda rows: 1e6
    drafter._usual_rate = lambda rows, token_seconds: math.inf
    drafter.num_right = drafter.num_wrong = 0

    def record(lead, was_right):
        drafter.num_right += was_right
        drafter.num_wrong += not was_right

    drafter.odds.record = record
