"""What is left, with the reason that the report gives."""

import pytest
import torch
from blocks import Block, C, Detector, assert_agree, block_with, conv, hooked, prepared
from torch import nn
from torch.nn import functional as F

import spconv
import spconv.pytorch as sp

LOG = []
COUNT = 0


def used_twice(self, x):
    y = self.conv1(x)
    normed = self.bn1(y.features)
    return y.replace_feature(F.relu(normed) - normed)


def returned_too(self, x):
    y = self.conv1(x)
    return y, y.replace_feature(self.bn1(y.features))


def overwritten_and_returned(self, x):
    y = self.conv1(x)
    self.relu(y.features)
    return y


def added_to_itself(self, x):
    y = self.conv1(x)
    return y + y


def overwrites_the_residual(self, x):
    skip = x.features
    skip += self.conv1(x).features
    return x


def overwrites_the_input_meanwhile(self, x):
    y = self.conv1(x)
    return y.features + self.relu(x.features)


def edits_the_input_meanwhile(self, x):
    y = self.conv1(x)
    x.features.mul_(2)
    return y.features + x.features


def reads_the_sites_meanwhile(self, x):
    y = self.conv1(x)
    return y.features + self.conv2(y.replace_feature(x.features)).features * 2


def in_another_order(self, x):
    return self.bn1(self.relu(self.conv1(x).features))


def adds_a_parameter(self, x):
    return self.conv1(x).features + self.bn1.bias


def uses_add_input(self, x):
    return self.bn1(self.conv1(x, x).features)


def appends(self, x):
    LOG.append(1)
    return self.first_half(x)


def counts(self, x):
    global COUNT
    COUNT += 1
    return self.first_half(x)


def prints(self, x):
    print("called")
    return self.first_half(x)


def branches_on_rows(self, x):
    return self.first_half(x) if x.features.shape[0] > 10 else x


def branches_on_a_mode(self, x):
    return x if torch.is_grad_enabled() else self.first_half(x)


def branches_on_a_result(self, x):
    extra = self.nothing(x)
    return self.first_half(x) if extra is None else self.first_half(self.first_half(x))


def branches_on_a_type(self, x):
    return self.first_half(x) if isinstance(self.nothing(x), sp.SparseConvTensor) else x


def branches_on_an_attribute(self, x):
    return self.first_half(x) if x.grid is None else x


def branches_on_identity(self, x):
    return self.first_half(x) if x.features is x.features else x


def changes_precision(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.first_half(x)


def passes_on_a_list(self, x):
    return self.conv1(x).features.view(self.sizes)


LEFT = {
    used_twice: "relu: its input is used elsewhere too",
    returned_too: "bn1: its input is used elsewhere too",
    overwritten_and_returned: "relu: its input is used elsewhere too",
    added_to_itself: "add: its input is used elsewhere too",
    overwrites_the_residual: "add: it overwrites its other operand",
    overwrites_the_input_meanwhile: "add: relu runs between it and conv1",
    edits_the_input_meanwhile: "add: mul_ runs between it and conv1",
    reads_the_sites_meanwhile: "add: another step runs between it and conv1",
    in_another_order: "bn1: a convolution applies one norm, one add and one ReLU, in that order",
    adds_a_parameter: "add: it adds a parameter or buffer",
    uses_add_input: "conv1: it is not called with just one tensor",
    appends: "forward: it uses LOG",
    counts: "forward: it assigns a global variable",
    passes_on_a_list: "forward: it passes on sizes, which is not a constant",
    prints: "forward: it calls print",
    branches_on_rows: "forward: it needs a value that depends on its input",
    branches_on_a_mode: "forward: it needs a value that depends on its input",
    branches_on_a_result: "forward: it asks whether a value is None",
    branches_on_a_type: "forward: it asks for the type",
    branches_on_an_attribute: "forward: it reads the attribute grid",
    branches_on_identity: "forward: it compares objects with `is`",
    changes_precision: "forward: it has a try or with statement",
}


@pytest.mark.parametrize("forward", LEFT, ids=lambda forward: forward.__name__)
def test_what_is_not_proved_safe_is_left(forward, capsys):
    model = prepared(block_with(forward))
    effects = len(LOG), COUNT
    fused = sp.fuse(model)
    assert LEFT[forward] in str(fused.fusion_report())
    assert (len(LOG), COUNT, capsys.readouterr().out) == (*effects, "")
    assert_agree(fused, model)


class Doubles(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("members", "left"),
    [
        (lambda: (conv(), Doubles(C)), ("1", "its class has a forward of its own")),
        (lambda: (conv(), hooked(nn.BatchNorm1d(C))), ("1", "it has hooks, or its forward was replaced")),
        (lambda: (hooked(conv()), nn.BatchNorm1d(C)), ("0", "it has hooks, or its forward was replaced")),
        (lambda: (conv(), nn.BatchNorm1d(C, track_running_stats=False)), ("1", "it has no running statistics")),
        (lambda: (nn.BatchNorm1d(C), nn.ReLU()), ("0", "it does not follow a convolution")),
        (lambda: (sp.SparseAvgPool3d(2), nn.BatchNorm1d(C)), ("1", "it does not follow a convolution")),
        (
            lambda: (sp.conv.SparseConvolution(3, C, C, act_type=spconv.core.Activation.Sigmoid), nn.BatchNorm1d(C)),
            ("1", "0 has an activation of its own"),
        ),
    ],
)
def test_layers_that_are_left(members, left, device):
    model = prepared(sp.SparseSequential(*members(), conv(), nn.ReLU()), device)
    fused = sp.fuse(model)
    report = fused.fusion_report()
    assert report.left[0] == left and report.folded == [("2", None, False, True)]
    assert_agree(fused, model, device)


class WithToolbox(Block):
    def __init__(self):
        super().__init__()
        self.onto = sp.SparseConvOnto3d(C, C, 2, 2, transposed=True)
        self.down = sp.SparseSequential(sp.SparseSumPool3d(2), sp.SparseInstanceNorm(C), conv(), nn.ReLU())
        self.pooled = sp.SparseSequential(
            conv(), self.relu, sp.SparseMaxPool3d(2, indice_key="max"), sp.SparseMaxUnpool3d(2, "max")
        )
        self.total = sp.SparseGlobalSumPool()

    def forward(self, x):
        y = self.onto(self.down(x), self.pooled(self.first_half(x)))
        y = y.replace_feature(torch.relu(self.bn2(y.features) + x.features))
        return sp.broadcast_mul(y, self.total(x))


def test_toolbox_layers_run_as_they_are(device):
    model = prepared(WithToolbox(), device)
    fused = sp.fuse(model)
    report = fused.fusion_report()
    assert [folded.conv for folded in report.folded] == ["down.2", "conv1", "pooled.0"]
    assert [left.name for left in report.left] == ["onto", "bn2", "add", "relu"]
    for rows in (60, 0):
        assert_agree(fused, model, device, rows=rows)


def test_children_of_a_forward_that_is_left_are_fused(device):
    model = prepared(Detector(), device)
    fused = sp.fuse(model)
    assert_agree(fused, model, device)
    assert isinstance(fused, Detector) and fused.describe() == "1 calls"
    assert str(fused.fusion_report()).splitlines() == [
        "Folded into 4 convolutions:",
        "  stages.0.3.0: stages.0.3.1, relu",
        "  stages.0.0.conv1: stages.0.0.bn1, relu",
        "  stages.0.0.conv2: stages.0.0.bn2, add, relu",
        "  stages.1.0: stages.1.1",
        "Left:",
        "  forward: it assigns the attribute calls",
        "  stages.0.1, 2: it does not follow a convolution",
    ]
