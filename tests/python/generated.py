"""Small random models, written in ordinary Python. The same seed gives the same source and the same weights."""

import enum
import random
import types

import torch
from torch import nn

import spconv
import spconv.pytorch as sp

C = 4

# In a statement, s and t are sparse tensors that exist, f and g features, and S and N new names for one of each.
# All lie on the input's sites. conv, norm and the like are members of the model.
LAYERS = [
    "{S} = self.{conv}({s})",
    "{S} = self.{conv}({s}); {N} = self.{norm}({S}.features)",
    "{S} = self.{conv}({s}); {S} = {S}.replace_feature(self.{relu}(self.{norm}({S}.features)))",
    "{S} = self.{conv}({s}); {S} = replace_feature({S}, F.relu(self.{norm}({S}.features) + {f}))",
    "{N} = self.{norm}(self.{conv}({s}).features); {N} += self.{conv}({t}).features; {N} = {N}.relu_()",
    "{S} = self.{sequence}({s})",
    "{S} = self.{sequence}({s}) + {t}",
    "{S} = self.{block}({s})",
    "{S} = self.up(self.down({s}.replace_feature({f})))",
    "{N} = self.{norm}({f})",
    "{N} = self.{relu}({f})",
    "{N} = torch.relu({f} + {g})",
    "{N} = torch.add({f}, {g})",
    "{N} = {s}.features",
    "{S} = {s}.replace_feature({f})",
    "{N} = self.linear({f})",
    "{N} = torch.cat([{f}[:, :2], {g}[:, 2:]], 1)",
]
ALIASES = [
    "{S} = {s}",
    "{N} = {f}",
    "{N} = {f}[:]",
    "{s} += {t}",
    "{f} += {g}",
    "{f} *= 0.5",
    "{f}.mul_(0.5)",
    "F.relu({f}, inplace=True)",
    "{S} = self.same({s})",
    "{S} = sp.SparseConvTensor({f}, {s}.indices, {s}.spatial_shape, {s}.batch_size)",
    "{N} = {f} * self.gain + self.offset",
]
ASSIGNMENTS = ["{s}.features = {f}", "{s}.features = self.{relu}(self.{norm}({s}.features))", "{s}.features += {f}"]
PYTHON = [
    "{N} = {f} if self.flag else {g}",
    "{N} = {f} * 2 if self.mode is Mode.TWICE else {f}",
    "{N} = {{Mode.ONCE: {f}, Mode.TWICE: {g}}}[self.mode]",
    "{N} = {f} / 2 if self.merge == add else {f}",
    "{N} = self.merge({f}, {g})",
    "{N} = {f} * getattr(self, 'absent', 0.5)",
    "{N} = {f} * getattr({s}, 'level', 1)",
    "{N} = -{f} if hasattr({s}, 'level') else {f}",
    "{N} = {f} if type({s}) is sp.SparseConvTensor else -{f}",
    "{N} = {f} if isinstance({s}, Tagged) else -{f}",
    "{N} = -{f} if {f} is {g} else {f}",
    "{N} = {f} * self.options.scale",
    "{N} = {f} * self.scales[1] * SCALE * settings.SCALE",
    "{N} = sum(item * weight for item, weight in zip([{f}, {g}], (0.25, 0.5)))",
    "{N} = [{f}, {g}][::-1].pop()",
    "{N} = (lambda a, b={g}: a - b)({f})",
    "{N} = self.closure({f})",
    "kept = []; {N} = self.collects(({f}, {{'into': kept}})); {N} = {N} + sum(kept)",
    "{N} = self.remembers({f}); {N} = {N} + self.remembers.last",
    "{N} = self.remembers({f}); {N} = {N} * 2 if self.remembers.is_odd else {N}",
    "{N} = self.watched({f}); {N} = {N} + self.seen",
    "{S} = self.tags({s})",
    "{N} = {f} * (self.gain if len({f}) > 70 else self.offset)",
    "{N} = {f} / max({f}.shape[0], 1)",
    "{N} = {f} - {f}.mean(0)",
    "{N} = {f}.view({f}.shape[0], 2, C // 2).softmax(2).flatten(1)",
]
RESULTS = ["{s}", "{f}", "{s}.replace_feature({f})", "{{'rows': {s}, 'more': [{f}, {g}]}}", "({t}, {s}.dense())"]

SCALE = 0.75
settings = types.ModuleType("settings")
settings.__getattr__ = lambda name: {"SCALE": 1.25}[name] if name == "SCALE" else object().missing
Mode = enum.Enum("Mode", "ONCE TWICE")


def add(a, b):
    return a + b


def replace_feature(out, features):
    return out.replace_feature(features) if "replace_feature" in out.__dir__() else None


class Tagged(sp.SparseConvTensor):
    def replace_feature(self, feature):
        return super().replace_feature(feature * 0.5)


class Tags(sp.SparseModule):
    def forward(self, x):
        return Tagged(x.features, x.indices, x.spatial_shape, x.batch_size)


class Collects(nn.Module):
    def forward(self, state):
        state[1]["into"].append(state[0] * 2)
        return state[0]


class Remembers(nn.Module):
    last, is_odd = 0.0, False

    def forward(self, features):
        self.last, self.is_odd = features.detach() * 0.5, not self.is_odd
        return features


def _forward_source(rng, api, statements, members):
    sparse, dense, lines = ["x"], ["f0"], ["def forward(self, x):", "    f0 = x.features"]

    def recent(names):
        return names[-1] if rng.random() < 0.6 else rng.choice(names)

    def filled(template):
        names = {"s": recent(sparse), "t": rng.choice(sparse), "f": recent(dense), "g": rng.choice(dense)}
        names |= {"S": f"s{len(lines)}", "N": f"f{len(lines)}"}
        sparse.extend([names["S"]] * ("{S}" in template))
        dense.extend([names["N"]] * ("{N}" in template))
        return template.format(**names, **{kind: rng.choice(choices) for kind, choices in members.items()})

    for _ in range(rng.randint(2, statements)):
        kinds = rng.choices([LAYERS, ALIASES, PYTHON, ASSIGNMENTS], [12, 4, 3, 3 * (api is spconv)])[0]
        lines.append(f"    {filled(rng.choice(kinds))}")
    lines.append(f"    return {filled(rng.choice(RESULTS) if statements > 3 else '{s}.replace_feature({f})')}")
    return "\n".join(lines)


def _module(rng, api, statements):
    def conv():
        kernel = rng.choice([3, 3, 1])
        return api.SubMConv3d(C, C, kernel, bias=rng.random() < 0.5, indice_key=rng.choice([None, f"k{kernel}"]))

    def norm():
        made = nn.BatchNorm1d(C)
        for tensor in (made.weight, made.bias, made.running_mean, made.running_var):
            tensor.data.uniform_(0.5, 1.5)
        return made

    def sequence():
        makers = [conv, conv, norm, norm, nn.ReLU, lambda: nn.ReLU(True), sp.SparseReLU, nn.Tanh, nn.Identity]
        return api.SparseSequential(*(rng.choice(makers)() for _ in range(rng.randint(0, 4))))

    makers = {"conv": conv, "norm": norm, "relu": lambda: nn.ReLU(rng.random() < 0.5), "sequence": sequence}
    makers["block"] = (lambda: _module(rng, api, 3)) if statements > 3 else sequence
    source = _forward_source(rng, api, statements, {kind: [f"{kind}0", f"{kind}1"] for kind in makers})
    names = {**globals(), "F": nn.functional}
    exec(source, names)
    module = type("Generated", (sp.SparseModule,), {"forward": names["forward"], "source": source})()

    makers = {f"{kind}{i}": make for kind, make in makers.items() for i in (0, 1)}
    makers |= {"linear": lambda: nn.Linear(C, C), "same": nn.Identity, "watched": nn.Tanh}
    makers |= {"collects": Collects, "remembers": Remembers, "tags": Tags}
    for name, make in makers.items():
        if f"self.{name}" in source:
            setattr(module, name, make())
    if "self.down" in source:
        module.down = api.SparseConv3d(C, C, 2, 2, indice_key=(key := f"down{rng.random()}"))
        module.up = api.SparseInverseConv3d(C, C, 2, key)
    if "self.watched" in source:
        module.seen = 0.0
        module.watched.register_forward_hook(lambda _, inputs, output: setattr(module, "seen", output.detach()))
    if "self.closure" in source:
        module.inner = inner = norm()
        module.closure = lambda features: inner(features)
    module.gain = nn.Parameter(torch.rand(C))
    module.register_buffer("offset", torch.rand(C))
    module.flag, module.mode, module.merge = rng.random() < 0.5, rng.choice(list(Mode)), rng.choice([add, torch.sub])
    module.options, module.scales = types.SimpleNamespace(scale=0.5), rng.choice([[1, 2], (1, 2)])
    return module


def model(seed, api=None):
    """The model, in eval mode, and the API whose tensors it takes."""
    rng = random.Random(seed)
    api = api or rng.choice([sp, sp, spconv])
    torch.manual_seed(seed)
    return _module(rng, api, 8).eval(), api


def source_of(module):
    return "\n".join(f"# {name}\n{m.source}" for name, m in module.named_modules() if hasattr(m, "source"))
