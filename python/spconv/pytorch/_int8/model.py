"""`to_int8`, and the module that it returns."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from spconv.pytorch._deploy import graph
from spconv.pytorch._deploy.graph import Graph, Node
from spconv.pytorch._deploy.layered import Layered, with_entries
from spconv.pytorch._deploy.layers import Layers
from spconv.pytorch._deploy.quantizing import Scales, folded_weights, may_stay_int8, quantize
from spconv.pytorch._int8.calibration import calibrate
from spconv.pytorch._int8.fake import FAKES, FakeLayers
from spconv.pytorch._int8.tracing import Slot, Trace, rows_of
from spconv.pytorch._layers.int8 import Scaled
from spconv.pytorch._ops.int8 import why_not_int8
from spconv.pytorch._torch_compat import pytree
from spconv.pytorch.core import SparseConvTensor


def to_int8(model: nn.Module, examples: Iterable[Any], *, keep: Iterable[str] = (), fake: bool = False) -> Int8Model:
    """A new model for inference, whose convolutions multiply int8 features and weights. It also captures and exports.

    Norms, additions and ReLUs are folded in, and the examples set the scales. Features stay int8 from one such layer to
    the next, but the input and the result have the model's dtype. `int8_report()` of the new model lists the
    convolutions that are not int8, with reasons. On a GPU it needs compute capability 8.0.

    Args:
        model: in `eval()`, and one that `export` takes: whatever that refuses is refused by name. Or a model from
            `fake=True`, which has its scales already, so that the examples are not read.
        examples: a few typical inputs, each a `SparseConvTensor`; or points, if the model begins with a `Voxelize`.
        keep: names of modules, as in `named_modules`. The convolutions in them keep the model's dtype.
        fake: gives a model for fine-tuning, which rounds as the real one does and passes gradients straight through.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"to_int8 takes a torch.nn.Module, got {type(model).__name__}")
    if isinstance(examples, (SparseConvTensor, Tensor, Mapping)) or not isinstance(examples, Iterable):
        raise TypeError(f"examples must be several inputs, not a {type(examples).__name__}. For one, write [example]")
    if isinstance(keep, str):
        raise TypeError(f"keep must be several names, not a str. For one, write [{keep!r}]")
    kept = _kept_places(model, keep)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        if isinstance(model, Int8Model) and model._differentiates:
            if kept or fake:
                raise ValueError("a model from fake=True has its layers chosen already, so keep and fake do not apply")
            return copy.deepcopy(model)._made_real()
        if name := next((name for name, module in model.named_modules() if isinstance(module, Scaled)), None):
            raise ValueError(
                f"{name} is int8 already. Give to_int8 the original model, or one from fake=True by itself"
            )
        calibrated = _calibrated(model, iter(examples), kept)
        return calibrated.train() if fake else calibrated._made_real()


@dataclass(frozen=True)
class Int8Report:
    """The convolutions and linear layers, in the order of running. Names are paths in the original model."""

    int8: list[str]
    left: list[tuple[str, str]]

    def __str__(self) -> str:
        lines = [f"{len(self.int8)} of {len(self.int8) + len(self.left)} convolutions are int8."]
        return "\n".join(lines + [f"  {name}: {reason}" for name, reason in self.left])


class Int8Model(Layered):
    """What `to_int8` returns: call it as the model. It is made with fake layers."""

    def __init__(self, network: Graph, layers: FakeLayers, trace: Trace, report: Int8Report) -> None:
        super().__init__(network, layers)
        self._differentiates = True
        self._input = trace.shape, trace.batch_size, self._input[2]
        self._template, self._report = trace.run.result, report
        self._check_attributes = trace.padded.attribute_check()

    def int8_report(self) -> Int8Report:
        """Print it, or read `int8`, a list of names, and `left`, a list of (name, reason)."""
        return self._report

    def _made_real(self) -> Int8Model:
        for position, step in enumerate(self.steps):
            if isinstance(step, FAKES):
                self.steps[position] = step.real()
        self._differentiates = False
        self.zero_grad()
        return self.requires_grad_(False).eval()

    def _checked(self, input: Any) -> SparseConvTensor:
        x = super()._checked(input)
        self._check_attributes(x)
        return x

    def _result(self, x: SparseConvTensor, outputs: list[Any]) -> Any:
        remaining = iter(outputs)

        def filled(slot: Any) -> Any:
            if not isinstance(slot, Slot):
                return slot
            y = next(remaining)
            if slot.attributes is None:
                return y.features if isinstance(y, SparseConvTensor) else y
            y = with_entries(y, x.indice_dict.copy())  # the layers around this model may need them
            y.__class__ = slot.kind or type(y)
            vars(y).update(copy.deepcopy(slot.attributes))
            return y

        return pytree.tree_map(filled, self._template)


def _kept_places(model: nn.Module, keep: Iterable[str]) -> dict[str, set[str]]:
    """For each name, the places of the nodes that its module and those in it would make."""
    modules = dict(model.named_modules(remove_duplicate=False))
    places = {module: graph.place_of(name) for name, module in model.named_modules()}
    kept = {}
    for name in keep:
        if name not in modules:
            raise ValueError(f"keep has {name!r}, but the model has no module of that name in named_modules()")
        kept[name] = {places[module] for module in modules[name].modules()}
    return kept


def _choose(model: nn.Module, network: Graph, kept: dict[str, set[str]]) -> tuple[list[Node], Int8Report]:
    """The convolutions that become int8."""
    steps = {node: node.step for node in network.nodes if isinstance(node.step, graph.Convolution)}
    for name, places in kept.items():
        if not any(node.place in places for node in steps):
            raise ValueError(f"keep has {name!r}, but no convolution or linear layer runs in that module")
    names = {graph.place_of(name): name or "(model)" for name, _ in model.named_modules()}
    chosen, report = [], Int8Report([], [])
    for node, step in steps.items():
        reason = why_not_int8(step.weight.shape, step.groups)
        if any(node.place in places for places in kept.values()):
            reason = "keep names it"
        if reason is None:
            chosen.append(node)
            report.int8.append(names[node.place])
        else:
            report.left.append((names[node.place], reason))
    if not chosen:
        raise ValueError(f"no layer of the model can be int8. {report}")
    return chosen, report


def _calibrated(model: nn.Module, examples: Any, kept: dict[str, set[str]]) -> Int8Model:
    first = next((example for example in examples if rows_of(example)), None)
    if first is None:
        raise ValueError("to_int8 needs at least one example that has rows")
    try:
        trace = Trace(model, first)
    except ValueError as error:
        raise ValueError(f"to_int8 takes a model, or a part of one, that can be exported, but {error}") from error
    network, device = trace.run.graph, trace.padded.inputs.device
    dtype = network.nodes[0].dtype
    chosen, report = _choose(model, network, kept)
    held = may_stay_int8(network, set(chosen))

    unrounded = Layered(network, Layers(dtype)).to(device).eval()
    unrounded._input = trace.shape, trace.batch_size, unrounded._input[2]
    scales = calibrate(network, unrounded, chain([first], examples), chosen, held)

    new = quantize(network, {x: Scales(scales[x.inputs[0]]) for x in chosen}, {x: scales[x] for x in held})
    layers = FakeLayers(dtype, {new[node]: folded_weights(node)[0].float() for node in chosen})
    return Int8Model(network, layers, trace, report).to(device)
