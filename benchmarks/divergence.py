"""The mean KL divergence from transformers in fp32, over the last 512 tokens of a stretch of the Python reference."""

import argparse
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from tokenloom.backends.native import NativeBackend
from tokenloom.backends.protocol import Backend, Capacity, Span
from tokenloom.models.architectures import build_graph
from tokenloom.models.locate import locate, open_checkpoint

SCORED = 512
TOPICS = ("execmodel", "types", "compound", "specialnames")  # each gives one stretch, with what follows it


def backends(given: argparse.Namespace) -> Iterator[tuple[str, Backend]]:
    for kv_type in given.kv_cache_dtype:
        capacity = Capacity(max(given.tokens), 1, kv_types=(kv_type, kv_type))
        for quantization in given.quantization:
            graph = build_graph(open_checkpoint(given.model))
            yield f"{quantization}, cache {kv_type}", NativeBackend(graph, capacity, quantization)
        for file in given.gguf:
            from tokenloom.backends.llamacpp import LlamaCppBackend

            model, label = open_checkpoint(file), f"{Path(file).name}, cache {kv_type}"
            yield f"{label}, native", NativeBackend(build_graph(model), capacity, "none")
            yield f"{label}, libllama", LlamaCppBackend(model, capacity, None, 0)


def logprobs_of(backend: Backend, tokens: list[int]) -> torch.Tensor:
    pages = list(range(backend.traits.cache.pages_for(len(tokens))))
    output = backend.forward([Span(tokens, 0, pages, SCORED)])
    return torch.from_numpy(output.logits(0, SCORED)).log_softmax(-1, dtype=torch.float64)


def divergence(backend: Backend, tokens: list[int], expected: torch.Tensor) -> float:
    theirs = expected.log_softmax(-1, dtype=torch.float64)
    return float((theirs.exp() * (theirs - logprobs_of(backend, tokens))).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", nargs="*", default=["none", "q8_0", "q4_0"])
    parser.add_argument("--kv-cache-dtype", nargs="+", default=["auto"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[512], help="the lengths of the stretches")
    parser.add_argument("--stretches", type=int, default=len(TOPICS), help="of each length")
    parser.add_argument("--gguf", nargs="*", default=[], help="files of the same model, run by us and by libllama")
    given = parser.parse_args()
    folder = locate(given.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["".join(topics[name] for name in TOPICS[first:]) for first in range(given.stretches)]
    stretches = {length: [tokenizer.encode(text)[:length] for text in texts] for length in given.tokens}
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        run = partial(reference, logits_to_keep=SCORED, use_cache=False)
        cases = {n: [(ids, run(torch.tensor([ids])).logits[0]) for ids in own] for n, own in stretches.items()}
    del reference, run

    print(f"{'':44}" + "".join(f"{length:>12}" for length in cases))
    for label, backend in backends(given):
        with closing(backend):
            means = [sum(divergence(backend, *case) for case in own) / len(own) for own in cases.values()]
        print(f"{label:44}" + "".join(f"{mean:12.7f}" for mean in means), flush=True)


if __name__ == "__main__":
    main()
