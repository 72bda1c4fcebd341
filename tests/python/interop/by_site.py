"""References that find sites in a dict, and inputs for them. Coordinates are sample first."""

import itertools

import torch


def cells(rows=60, axes=3, low=-4, high=4, samples=2, seed=0):
    shape = (samples,) + (high - low,) * axes
    picked = torch.randperm(torch.Size(shape).numel(), generator=torch.Generator().manual_seed(seed))[:rows]
    return (torch.stack(torch.unravel_index(picked, shape), 1) + torch.tensor([0] + [low] * axes)).int()


def sites(coordinates):
    return [tuple(row) for row in coordinates.tolist()]


def moved(site, offset, sign=1):
    return (site[0], *(at + sign * step for at, step in zip(site[1:], offset, strict=True)))


def floored(site, stride):
    return (site[0], *(at // step * step for at, step in zip(site[1:], stride, strict=True)))


def first_axis_fastest(axes):
    return [offset[::-1] for offset in itertools.product(*axes[::-1])]


def windows(inputs, features, outputs, offsets, sign=1):
    """[outputs, taps, channels], and whether each is active. The first of duplicate inputs stands for the site."""
    row_of = {site: row for row, site in reversed(list(enumerate(inputs)))}
    rows = [[row_of.get(moved(site, offset, sign), -1) for offset in offsets] for site in outputs]
    rows = torch.tensor(rows, dtype=torch.long, device=features.device).view(len(outputs), len(offsets))
    return torch.cat([features, features.new_zeros(1, features.shape[1])])[rows], rows >= 0


def convolved(inputs, features, outputs, offsets, kernel, sign=1):
    values = windows(inputs, features, outputs, offsets, sign)[0]
    return torch.einsum("nti,tio->no", values, kernel.view(len(offsets), *kernel.shape[-2:]))


def assert_same_with_gradients(actual, expected, *leaves):
    upstream = torch.randn_like(expected)
    found, wanted = ([y, *torch.autograd.grad(y, leaves, upstream, retain_graph=True)] for y in (actual, expected))
    torch.testing.assert_close(found, wanted)
