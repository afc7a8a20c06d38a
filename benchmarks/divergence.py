"""The mean KL divergence from transformers in fp32, over 512 tokens of the Python reference's `execmodel` topic."""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

from tokenloom import _kernels
from tokenloom.backends.native import NativeBackend
from tokenloom.backends.protocol import Capacity, Span
from tokenloom.models.architectures import build_graph
from tokenloom.models.locate import locate, open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", nargs="*", default=["none", "q8_0", "q4_0"])
    parser.add_argument("--kernels", nargs="+", default=_kernels.instruction_sets()[:1])
    parser.add_argument("--gguf", nargs="*", default=[], help="files of the same model, run by us and by libllama")
    given = parser.parse_args()
    folder = locate(given.model)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(topics["execmodel"])[:512]
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = reference(torch.tensor([tokens])).logits[0].double()

    def report(label: str, logits: torch.Tensor) -> None:
        ours, theirs = logits.double().log_softmax(-1), expected.log_softmax(-1)
        divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
        print(f"{label:32} KL {divergence:.7f}  largest logit error {(logits - expected).abs().max():.3f}")

    for source, quantization in [(given.model, quantization) for quantization in given.quantization]:
        for kernels in given.kernels:
            backend = NativeBackend(
                source, build_graph(open_checkpoint(source)), Capacity(), quantization, None, kernels
            )
            output = backend.forward([Span(tokens, 0, list(range(16)), len(tokens))])
            report(f"{quantization} {kernels}", torch.from_numpy(output.logits(0, len(tokens))))
    for file in given.gguf:
        from tokenloom.backends.llamacpp import LlamaCppBackend

        model, span = open_checkpoint(file), Span(tokens, 0, list(range(16)), len(tokens))
        ours, theirs = (
            NativeBackend(file, build_graph(model), Capacity(), "none"),
            LlamaCppBackend(model, Capacity(512, 1), None, 0),
        )
        for label, either in (("native", ours), ("libllama", theirs)):
            report(f"{model.path.name} {label}", torch.from_numpy(either.forward([span]).logits(0, len(tokens))))


if __name__ == "__main__":
    main()
