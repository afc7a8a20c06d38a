"""The draw of kernels/sampling.h, for a batch whose logits stay on a GPU."""

from collections.abc import Sequence

import torch

from tokenloom._kernels import GREEDY_BELOW
from tokenloom.backends.protocol import DeviceSampling

_WORD = 0xFFFFFFFF


def sample(rows: torch.Tensor, settings: Sequence[DeviceSampling]) -> list[int]:
    """See `StepOutput.sample`."""
    device = rows.device
    rows = rows.to(torch.float32, copy=True)
    for row, each in zip(rows, settings, strict=True):
        if len(each.biased):
            row.index_add_(0, torch.tensor(each.biased, device=device), torch.tensor(each.biases, device=device))
    columns = torch.tensor([each[:4] for each in settings], dtype=torch.float32, device=device).T[..., None]
    temperature, top_k, top_p, min_p = columns
    logits, tokens = rows.sort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=device)
    weights = ((logits - logits[:, :1]) / temperature.clamp(min=GREEDY_BELOW)).exp()  # the best has 1

    top_k = torch.where(temperature < GREEDY_BELOW, 1, top_k)
    weights = torch.where((ranks < top_k) | (top_k == 0), weights, 0)
    sums = weights.cumsum(-1)
    in_top_p = (sums - weights < top_p * sums[:, -1:]) | (top_p == 1)
    weights = torch.where((in_top_p & (weights >= min_p)) | (ranks == 0), weights, 0)

    times = _exponential_noise(tokens, [each.noise_key for each in settings]) / weights
    winners = tokens.gather(1, times.argmin(-1, keepdim=True))
    return list(torch.where(logits[:, :1].isfinite(), winners, -1)[:, 0].tolist())


def _exponential_noise(tokens: torch.Tensor, keys: Sequence[int]) -> torch.Tensor:
    low, high = torch.tensor([(key & _WORD, key >> 32) for key in keys], device=tokens.device).T[..., None]
    uniform = (_scramble(_scramble(tokens ^ low) ^ high).float() + 0.5) * 2**-32
    return -torch.log1p(-uniform.clamp(max=1 - 2**-24))


def _scramble(words: torch.Tensor) -> torch.Tensor:
    """As in kernels/noise.h. torch lacks most operations on uint32, so the words are held in 64 bits."""
    words = (words ^ words >> 16) * 0x85EBCA6B & _WORD
    words = (words ^ words >> 13) * 0xC2B2AE35 & _WORD
    return words ^ words >> 16
