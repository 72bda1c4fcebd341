"""Ordinary Python in a forward: what is understood folds, and the rest runs as it was written."""

import collections
import contextlib
import dataclasses
import enum
import functools
import logging
import math
import types
import weakref

import numpy as np
import pytest
import torch
from blocks import Block, C, assert_agree, block_with, conv, prepared, scan, separate_steps
from torch import nn
from torch.nn import functional as F

import spconv.pytorch as sp

Mode = enum.Enum("Mode", "SUM MEAN")
Sizes = collections.namedtuple("Sizes", "low high")
STATE = {"scale": 1.0}
CALLS = 0
settings = types.ModuleType("settings")
settings.__getattr__ = lambda name: 0.25 if name == "CLIP" else object().missing


@dataclasses.dataclass(slots=True)
class Slotted:
    norm: nn.Module


class Always(float):
    def __eq__(self, other):
        return True


def add(a, b):
    return a + b


class Collects(nn.Module):
    def forward(self, f, state):
        state[0]["into"].append(f * 2)
        return f


class Counts(nn.Module):
    calls, last = 0, None

    def forward(self, f):
        global CALLS
        CALLS += 1
        self.calls, self.last, self.found = self.calls + 1, f * 3, True
        return f


class Wraps(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x)


class Halves(sp.SparseConvTensor):
    def replace_feature(self, feature):
        return super().replace_feature(feature / 2)


def halving(x):
    return Halves(x.features, x.indices, x.spatial_shape, x.batch_size)


def with_tail(tail):
    """A convolution and a norm, so that there is something to fold, and then `tail`."""
    model = block_with(lambda self, x: self.tail(self.bn1(self.conv1(x).features), x))
    type(model).tail = tail
    model.mode, model.merge, model.sizes, model.weights = Mode.MEAN, add, Sizes(1, 2), (0.5, np.float32(2))
    model.always, model.collects, model.counts, model.same = Always(1), Collects(), Counts(), nn.Identity()
    model.heads = nn.ModuleDict({"a": nn.Linear(C, C), "b": nn.Tanh()})
    model.chain = nn.ModuleList([nn.Tanh(), nn.Sigmoid(), nn.Softplus()])
    model.plain = Wraps(lambda x: types.SimpleNamespace(features=None))
    return prepared(model)


def grows_a_list(self, f, x):
    parts = [f]
    for layer in self.chain[1:]:
        parts += [layer(torch.cat(parts, 1))]
    first, *rest = parts
    return first, {f"level{i}": part for i, part in enumerate(reversed(rest), 1)}


def reads_a_list_that_a_child_fills(self, f, x):
    kept = []
    return self.collects(f, ({"into": kept},)) + sum(kept)


def changes_a_list_through_another_name(self, f, x):
    kept = [f]
    self.same(kept)[0].mul_(2)
    return kept, kept


def rebinds_with_an_operator(self, f, x):
    g = f
    g @= self.heads["a"].weight
    return f, g


def changes_a_shape(self, f, x):
    y = self.conv2(x)
    shape = y.spatial_shape
    shape *= 0
    shape += [9, 9, 9]
    return y.replace_feature(f), x.replace_feature(f), y


FOLDED = {
    "function compared": lambda self, f, x: f / 2 if self.merge == add and self.merge is not F.relu else f,
    "enum": lambda self, f, x: {self.mode: f, self.mode.name: f * 2 if self.mode is Mode.MEAN else f},
    "absent setting": lambda self, f, x: f * getattr(self, "scale", 3) if not hasattr(self, "other") else f,
    "numbers": lambda self, f, x: f * self.weights[1] / math.sqrt(max(self.weights)) + (sum([0.1] * 10) == 1),
    "module dict": lambda self, f, x: {name: head(f) for name, head in self.heads.items() if name in self.heads},
    "generator": lambda self, f, x: sum(layer(f) * w for layer, w in zip(self.chain, self.weights, strict=False)),
    "default": lambda self, f, x: (lambda a, b=f, *, c=2: a * c - b)(*[f], **{"c": 5}),
    "index": lambda self, f, x: (f[:, [1, 0]], f[: x.features.shape[0] // 2], x.spatial_shape + list(self.weights)),
    "attribute that a child sets": lambda self, f, x: self.counts(f) * self.counts.calls + self.counts.last,
    "other functions of PyTorch": lambda self, f, x: torch.special.expit(F.max_pool1d(f, 2)),
    "list": grows_a_list,
    "operator in place": rebinds_with_an_operator,
    "shape in place": changes_a_shape,
}
LEFT = {
    "absent attribute": lambda self, f, x: f if getattr(x, "stride", None) is None else f * 2,
    "attribute of a result": lambda self, f, x: f if self.plain(x).features is None else f * 2,
    "computed attribute": lambda self, f, x: f.clamp(max=settings.CLIP),
    "own comparison": lambda self, f, x: f if self.always == 2 else f * 2,
    "named tuple": lambda self, f, x: f * self.sizes.high,
    "global dict": lambda self, f, x: f * STATE["scale"],
    "branch on what a child sets": lambda self, f, x: self.counts(f) * (2 if self.counts.calls % 2 else 3),
    "attribute that a child adds": lambda self, f, x: self.counts(f) * hasattr(self.counts, "found"),
    "tensor in a list": lambda self, f, x: f * (x.features in [x.features]),
    "attribute that raises": lambda self, f, x: f * hasattr(x, "dim"),
    "callable": lambda self, f, x: f * callable(x),
    "class of a child": lambda self, f, x: f * (type(self.shortcut) is sp.SparseSequential),
    "string of a module": lambda self, f, x: f * len(f"{self.bn1}"),
    "list in a tuple": reads_a_list_that_a_child_fills,
    "list under two names": changes_a_list_through_another_name,
}


@pytest.mark.parametrize("case", [*FOLDED, *LEFT])
def test_tail(case):
    model = with_tail({**FOLDED, **LEFT}[case])
    model.shortcut = prepared(sp.SparseSequential(conv(), nn.ReLU()))
    fused = sp.fuse(model)
    assert (("conv1", "bn1", False, False) in fused.fusion_report().folded) == (case in FOLDED)
    for rows in (60, 30):
        assert_agree(fused, model, rows=rows)


def test_a_global_that_a_child_changes_is_read_afterwards():
    fused = sp.fuse(with_tail(lambda self, f, x: self.counts(f) * 0 + CALLS))
    assert fused.fusion_report().folded
    for _ in range(2):
        assert fused(scan())[0, 0] == CALLS


def test_a_class_in_a_message_costs_nothing():
    def forward(self, x):
        assert x is not None, f"{self.__class__.__name__} got {type(x)}, a {type(x).__name__}"
        return self.first_half(x)

    assert sp.fuse(block_with(forward)).fusion_report().folded


def test_a_model_that_asks_for_its_own_class_keeps_it():
    model = prepared(block_with(lambda self, x: self.first_half(x) if type(self).__base__ is Block else x))
    fused = sp.fuse(model)
    assert type(fused) is type(model) and "calls type" in str(fused.fusion_report())
    assert_agree(fused, model)
    with pytest.raises(RuntimeError, match="for inference"):
        fused.train()


def doubles_blocks(module, inputs, y):
    return y.replace_feature(y.features * 2) if type(module) is Block else y


@pytest.mark.parametrize(
    "tail",
    [
        lambda self, f, x: f * (type(self.outer.wrap) is Block),
        lambda self, f, x: f * [type(module) for module in self.modules()].count(Block),
        None,
    ],
    ids=["by name", "by a walk", "in a hook"],
)
def test_a_class_may_be_asked_for_from_anywhere(tail):
    model = with_tail(tail or (lambda self, f, x: self.outer(x).features))
    model.outer = prepared(Wraps(Block()))
    if tail is None:
        model.outer.wrap.register_forward_hook(doubles_blocks)
    assert_agree(sp.fuse(model), model)


def test_an_argument_is_read_on_each_call():
    model = prepared(block_with(lambda self, x, options: self.first_half(x).features * (2 if options.twice else 1)))
    fused = sp.fuse(model)
    for options in (types.SimpleNamespace(twice=value) for value in (True, False)):
        torch.testing.assert_close(fused(scan(), options), model(scan(), options))


def test_a_subclass_of_the_tensor_is_not_folded(device):
    block = prepared(Block(), device)
    fused_block = sp.fuse(block)
    assert_agree(lambda x: fused_block(halving(x)), lambda x: block(halving(x)), device)

    model = prepared(block_with(lambda self, x: self.first_half(self.wraps(x))), device)
    wraps = [halving]
    model.wraps = Wraps(lambda x: wraps[0](x))
    fused = sp.fuse(model)
    assert_agree(fused, model, device)
    wraps[0] = lambda x: x
    assert not separate_steps(fused, scan(device))


def test_assigning_features_is_still_refused_in_2x():
    def forward(self, x):
        y = self.conv1(x)
        y.features = self.bn1(y.features)
        return y

    with pytest.raises(ValueError, match="features cannot be assigned"):
        sp.fuse(prepared(block_with(forward)))(scan())


LATER = {
    "hook": lambda model, change: model.inner.wrap[0].register_forward_hook(lambda *_: change()),
    "hook on its own class": lambda model, change: model.inner.register_forward_pre_hook(lambda *_: change()),
    "global hook": lambda model, change: nn.modules.module.register_module_forward_hook(
        lambda module, *_: change() if module is model.inner else None
    ),
    "forward": lambda model, change: setattr(model.inner.wrap[0], "forward", lambda f: change() or f),
    "child": lambda model, change: model.inner.wrap.append(Wraps(lambda f: change() or f)),
    "callback": lambda model, change: setattr(model.plain, "wrap", lambda f: change() or f),
}


@pytest.mark.parametrize("case", LATER)
def test_code_that_is_added_later_may_change_a_setting_in_the_middle(case):
    model = with_tail(lambda self, f, x: self.inner(self.plain(f)) * self.weights[0])
    model.inner, model.plain = Wraps(nn.Sequential(nn.Tanh())), Wraps(torch.neg)
    fused, found = sp.fuse(model), []
    assert not separate_steps(fused, scan())
    for net in fused, model:
        added = LATER[case](net, functools.partial(setattr, net, "weights", (3,)))
        with added if case == "global hook" else contextlib.nullcontext():
            found.append(net(scan()))
    torch.testing.assert_close(*found)


def test_a_change_in_the_middle_that_could_not_be_foreseen_is_an_error():
    model, callbacks = with_tail(lambda self, f, x: self.plain(f) * self.weights[0]), []
    model.plain = Wraps(lambda f: [call() for call in callbacks] and f)
    fused = sp.fuse(model)
    callbacks.append(lambda: None)
    fused(scan())
    callbacks.append(lambda: setattr(fused, "weights", (3,)))
    with pytest.raises(RuntimeError, match="weights was changed in the middle of a fused forward"):
        fused(scan())


def recursive(model):
    def post(f, times=2):
        return post(model.bn2(f), times - 1) if times else f

    return post


def in_a_list(model):
    layers = [{"norm": model.bn2}]
    return lambda f: layers[0]["norm"](f)


def weakly(model):
    reference = weakref.ref(model)
    return lambda f: reference().bn2(f)


REFERENCES = {
    "closure": lambda model: lambda f: model.bn2(f),
    "default": lambda model: lambda f, norm=model.bn2: norm(f),
    "bound method": lambda model: model.bn2.forward,
    "partial": lambda model: functools.partial(lambda scale, f: model.bn2(f) * scale, 2),
    "decorated": lambda model: torch.no_grad()(lambda f: model.bn2(f)),
    "method of a parameter": lambda model: model.bn2.weight.mul,
    "recursive": recursive,
    "list": in_a_list,
    "weak": weakly,
}


@pytest.mark.parametrize("as_hook", [False, True])
@pytest.mark.parametrize("case", REFERENCES)
def test_code_that_refers_to_the_original_is_rebound(case, as_hook):
    def make():
        torch.manual_seed(0)
        model = with_tail(lambda self, f, x: self.same(f) if as_hook else self.post[0](f))
        post = REFERENCES[case](model)
        model.post = (post,)
        model.same.register_forward_hook(lambda _, inputs, output: post(output))
        return model

    model = make().train()
    fused = sp.fuse(model)
    model.bn2.weight.data.zero_()
    assert_agree(fused, make())
    assert model.bn2.num_batches_tracked == 0


def test_a_hook_still_reaches_what_is_not_the_models():
    model, outputs = prepared(Block()), []
    watcher = types.SimpleNamespace(model=model, outputs=outputs)
    model.bn1.register_forward_hook(lambda *_: outputs.append(1))
    model.bn2.register_forward_hook(lambda *_: watcher.outputs.append(2))
    sp.fuse(model)(scan())
    assert outputs == [1, 2]


def test_a_logger_is_not_followed(monkeypatch):
    model = prepared(Block())
    model.logger = logging.getLogger("model")
    stream = types.SimpleNamespace(variables={"model": model})
    monkeypatch.setattr(model.logger, "handlers", [logging.StreamHandler(stream)])
    assert_agree(sp.fuse(model), model)


def test_what_cannot_be_rebound_is_refused(monkeypatch):
    model = with_tail(lambda self, f, x: self.post(f))
    trainer = types.SimpleNamespace(model=model)
    monkeypatch.setitem(STATE, "model", model)
    slotted = Slotted(model.bn2)
    for model.post in (lambda f: trainer.model.bn2(f), lambda f: STATE["model"].bn2(f), lambda f: slotted.norm(f)):
        with pytest.raises(ValueError, match="but post would still use the original"):
            sp.fuse(model)

    norm = nn.BatchNorm1d(C)
    model = sp.SparseSequential(with_tail(lambda self, f, x: norm(f)), norm)
    with pytest.raises(ValueError, match=r"but 0\.forward would still use the original"):
        sp.fuse(model)


AUTOMATIC, SCALES = object(), types.SimpleNamespace(all=[2])


def test_what_the_model_shares_with_a_global_stays_one_object(monkeypatch):
    model = with_tail(
        lambda self, f, x: f * self.scales.all[0] * (3 if self.scales is SCALES else 1) + (self.mode is AUTOMATIC)
    )
    model.scales, model.mode, model.own = SCALES, AUTOMATIC, [1]
    fused = sp.fuse(model)
    monkeypatch.setattr(SCALES, "all", [5])
    assert_agree(fused, model)
    assert fused.own is not model.own


def test_a_table_by_the_id_of_a_module_is_refused():
    model = with_tail(lambda self, f, x: f * self.scales.get(id(self.bn2), 1))
    model.scales = {id(model.bn2): 2}
    with pytest.raises(ValueError, match="but scales would still use the original"):
        sp.fuse(model)
