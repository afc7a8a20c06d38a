"""Chooses the format that each of a graph's matrices runs in."""

import re
from collections.abc import Iterator, Mapping

from tokenloom._kernels import Format, packed_size
from tokenloom.models import graph as ops
from tokenloom.models.checkpoint import FLOATS, Tensor

_EIGHT_BITS = ("Q8_0", "INT8")
_WIDER = {"Q4_K": "Q5_K", "Q5_K": "Q6_K", "Q6_K": "Q8_0"}
_LAYER = re.compile(r"\.layers\.(\d+)\.")

Formats = Mapping[Tensor, str]


def choose_formats(graph: ops.Graph, quantization: str) -> Formats:
    """Floats become what `quantization` says, as do 8-bit weights if that is narrower. All else stays as it is."""
    uses = list(_uses(graph))
    num_layers = 1 + max((_layer_of(tensors[0]) for tensors, _ in uses), default=0)
    formats: dict[Tensor, str] = {}
    for tensors, role in uses:
        wanted = _wanted(tensors[0], role, quantization.upper(), num_layers)
        chosen = {_format_of(tensor, role, wanted) for tensor in tensors}
        if graph.head is None and role == "linear" and chosen == {"Q8_0"} and tensors[0].dtype in FLOATS:
            chosen = {"Q8_H"}  # which halves an encoder's error
        formats |= dict.fromkeys(tensors, chosen.pop() if len(chosen) == 1 else "Q8_0")
    return formats


def packed_bytes(formats: Formats) -> int:
    """The memory that the weights are going to take."""
    return sum(packed_size(tensor.shape[0], tensor.shape[1], Format[kind]) for tensor, kind in formats.items())


def describe(formats: Formats, quantization: str) -> str:
    """For the log, such as "GPTQ weights as stored (0.4 GB)"."""
    origins = " and ".join(sorted({tensor.origin for tensor in formats} - {""}))
    own = {tensor: kind for tensor, kind in formats.items() if tensor.origin or not origins}
    changed = sum(tensor.size for tensor, kind in own.items() if kind != tensor.dtype)
    if 2 * changed < sum(tensor.size for tensor in own):
        state = "as stored"
    elif quantization == "none":
        state = "decoded to f16"
    else:
        state = f"{'decoded' if origins else 'quantized'} to {quantization}"
    return f"{origins} weights {state} ({packed_bytes(formats) / 1e9:.2f} GB)".lstrip()


def _uses(graph: ops.Graph) -> Iterator[tuple[list[Tensor], str]]:
    """Matrices that have to share a format, and their role: "table", "linear", "exact" or "batched"."""
    if graph.head is not None:
        yield [graph.head], "table"
    if graph.mtp is not None:
        yield from _uses(graph.mtp)
    for op in graph.operations:
        if isinstance(op, ops.Embedding):
            yield [op.table], "table"
        elif isinstance(op, ops.Linear):
            yield from (([matrix], "exact" if op.exact else "linear") for matrix in op.targets.values())
        elif isinstance(op, ops.HeadLinear):
            yield op.matrices, "batched"
        elif isinstance(op, ops.MoE):
            projections = filter(None, (op.experts.gate, op.experts.up, op.experts.down))
            yield from ((projection.matrices, "batched") for projection in projections)
        elif isinstance(op, ops.LoRA):
            yield from (([op.down], "exact"), ([op.up], "exact"))


def _format_of(tensor: Tensor, role: str, wanted: str | None) -> str:
    if tensor.dtype in FLOATS:
        # What has been decoded from a few bits loses nothing that matters in 16.
        return wanted or ("F16" if tensor.origin else tensor.dtype)
    if tensor.dtype in _EIGHT_BITS and wanted and wanted != "Q8_0":
        return wanted
    if tensor.input_order and role not in ("linear", "exact"):  # nothing else can reorder its inputs
        return wanted or "F16"
    return tensor.dtype


def _wanted(tensor: Tensor, role: str, quantization: str, num_layers: int) -> str | None:
    """What the matrix becomes if it is stored as floats. None leaves it so."""
    if quantization == "NONE" or role == "exact":
        return None
    if quantization not in _WIDER:
        return "Q8_0" if role == "table" else quantization  # an error in the head goes straight into the logits
    kind = "Q6_K" if role == "table" or _is_sensitive(tensor, num_layers) else quantization
    return _WIDER[kind] if tensor.shape[1] % 256 else kind  # as in llama.cpp, whose files cannot hold the rest


def _is_sensitive(tensor: Tensor, num_layers: int) -> bool:
    """Those that llama.cpp's Q4_K_M and Q5_K_M give 6 bits, and the values of every other layer too."""
    if re.search(r"\.(v|qkv)_proj", tensor.name):
        return True
    layer, eighth = _layer_of(tensor), num_layers // 8
    is_chosen = not eighth <= layer < 7 * num_layers // 8 or (layer - eighth) % 3 == 2
    return is_chosen and re.search(r"\.(down_proj|w2|output_linear)\b", tensor.name) is not None


def _layer_of(tensor: Tensor) -> int:
    found = _LAYER.search(tensor.name)
    return int(found[1]) if found else 0
