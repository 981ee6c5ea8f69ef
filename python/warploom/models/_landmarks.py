"""Ways to summarise [sequences, tokens, size] in fewer tokens."""

import torch
from torch import Tensor
from torch.nn import functional

_KMEANS_STEPS = 6


def segment_means(x: Tensor, count: int) -> Tensor:
    """Means of `count` runs along axis 1. Where they cannot be equal, the last are one longer."""
    size, longer = x.shape[1] // count, x.shape[1] % count
    short, long = x.split([(count - longer) * size, longer * (size + 1)], 1)
    runs = short.unflatten(1, (count - longer, size)), long.unflatten(1, (longer, size + 1))
    return torch.cat([run.mean(2) for run in runs], 1)


def sampled(x: Tensor, count: int) -> Tensor:
    """Drawn with replacement, at the same positions of each sequence."""
    return x[:, torch.randint(x.shape[1], (count,), device=x.device)]


def most_orthogonal(x: Tensor, count: int) -> Tensor:
    """Starts at a random token, and adds the one least parallel to any that was taken."""
    directions = functional.normalize(x, dim=-1)
    sequence = torch.arange(x.shape[0], device=x.device)
    taken = [torch.randint(x.shape[1], (x.shape[0],), device=x.device)]
    closeness = x.new_zeros(x.shape[:2])
    for _ in range(count - 1):
        cosines = (directions @ directions[sequence, taken[-1], :, None]).squeeze(2).abs()
        closeness = closeness.maximum(cosines).scatter(1, taken[-1][:, None], torch.inf)
        taken.append(closeness.argmin(1))
    return x[sequence[:, None], torch.stack(taken, 1)]


def kmeans(x: Tensor, count: int, *, spherical: bool) -> Tensor:
    """Centres of clusters. One that loses all its tokens moves to the origin."""
    x = functional.normalize(x, dim=-1) if spherical else x
    centres = x[:, torch.randperm(x.shape[1], device=x.device)[:count]]
    for _ in range(_KMEANS_STEPS):
        likeness = x @ centres.mT
        if not spherical:
            likeness -= centres.square().sum(2)[:, None] / 2
        members = torch.zeros_like(likeness).scatter_(2, likeness.argmax(2, keepdim=True), 1)
        centres = members.mT @ x / members.sum(1).clamp(min=1)[..., None]
        centres = functional.normalize(centres, dim=-1) if spherical else centres
    return centres
