"""Every private PyTorch name that the package uses, so that a new release has one file to be checked against."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo as without_compiler
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = ["BatchNormBase", "TorchDispatchMode", "pytree", "without_compiler", "without_dispatch_modes"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Tracers

has_func_transform = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
check, check_value = torch._check, torch._check_value


def has_fake_tensors() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_in_make_fx() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


class _CallCounts(dict[Any, int]):
    def __setitem__(self, function: Any, count: int) -> None:
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(
                "torch.export would leave out an assignment to a tensor's `data`. Use the new tensor, or `copy_` it"
            )
        super().__setitem__(function, count)


def refuse_assignments_to_data() -> None:
    """In the trace that is running, past ones included. All that it does with one is to count the call."""
    for mode in torch.overrides._get_current_function_mode_stack():
        tracer = getattr(mode, "tracer", None)
        if tracer is not None and type(counts := getattr(tracer, "torch_fn_counts", None)) is dict:
            tracer.torch_fn_counts = _CallCounts()
            for function, count in counts.items():
                tracer.torch_fn_counts[function] = count


def sizes_may_depend_on_data() -> bool:
    mode = torch._guards.detect_fake_mode()
    return mode is not None and mode.shape_env is not None and mode.shape_env.allow_dynamic_output_shape_ops


def run_while_tracing(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would load the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def serial_in_graph() -> int:
    """For an operator whose results have sizes that depend on data. It rises with each such size.

    The compiler merges calls with equal arguments, and then misses the sizes of the one that it dropped.
    """
    mode: Any = torch._guards.detect_fake_mode()
    return len(mode.shape_env.var_to_range)


def _traced_frame() -> Any:
    """For functions that the compiler runs while it traces: the frame that called them."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx


def is_tracing_add_in_place(function: str) -> bool:
    """Whether `+=` called the function of this name that is being traced."""
    frame = _traced_frame()
    while frame.f_code.co_name != function:
        frame = frame.parent
    instruction = frame.parent.current_instruction
    return bool(instruction.opname == "INPLACE_ADD" or (instruction.opname, instruction.arg) == ("BINARY_OP", 13))


def value_from_held_arrays(local: str) -> Any:
    """The value of a variable that is being traced, if it is made from NumPy arrays that modules or globals hold.

    The compiler takes those for tensors. This makes them constants: it compiles again if they change. Otherwise None.
    """
    frame = _traced_frame()
    variable = frame.symbolic_locals[local].realize()
    if variable.is_python_constant():
        return None
    node = variable.as_proxy().node
    waiting, seen = [node], set()
    sources: list[Any] = []
    while waiting:
        if (earlier := waiting.pop()) not in seen:
            seen.add(earlier)
            waiting += earlier.all_input_nodes
            if earlier.op in ("placeholder", "get_attr"):
                sources.append(getattr(earlier.meta.get("grapharg"), "source", None))
    origins = torch._guards.GuardSource
    held = (origins.GLOBAL, origins.LOCAL_UNSPECIALIZED_NN_MODULE, origins.GLOBAL_UNSPECIALIZED_NN_MODULE)
    if not all(isinstance(s, torch._dynamo.source.NumpyTensorSource) and s.guard_source in held for s in sources):
        return None

    def equals_its_present_value(builder: Any, guard: Any) -> None:
        present = builder.get(guard).copy()
        builder.get_guard_manager(guard).add_lambda_guard(
            partial(np.array_equal, present), [f"{guard.name} == {present}"], guard.user_stack
        )

    for source in sources:
        torch._dynamo.guards.install_guard(source.base.make_guard(equals_its_present_value))
    return torch._dynamo.utils.get_real_value(node, frame.output.current_tracer)


def share_traced_attributes(source: str, target: str, own: frozenset[str]) -> None:
    """Gives one variable that is being traced the attributes of another, but for those in `own`.

    The compiler cannot trace a loop over them. It does not look at a value here, so one that the model does not use
    may be anything, and may change. It compiles again if the names do.
    """
    frame = _traced_frame()
    giver, taker = (frame.symbolic_locals[name].realize() for name in (source, target))
    effects, variables = frame.output.side_effects, torch._dynamo.variables
    output, attributes = frame.output, {}

    class Unread(variables.lazy.LazyCache):  # type: ignore[misc, name-defined]
        def realize(self) -> None:
            if output.should_exit:  # it is only being handed to a result, which needs no guard
                self.vt = variables.VariableTracker(
                    source=self.source, mutation_type=variables.base.ValueMutationExisting()
                )
            else:
                super().realize()

    if giver.source is not None and not isinstance(giver.mutation_type, variables.base.AttributeMutationNew):
        names = vars(giver.value).keys() - own
        for name in sorted(names):
            place = torch._dynamo.source.AttrSource(giver.source, name)
            attributes[name] = variables.LazyVariableTracker(Unread(vars(giver.value)[name], place), source=place)

        def has_these_names(builder: Any, guard: Any) -> None:
            builder.get_guard_manager(guard).add_lambda_guard(
                lambda x: vars(x).keys() - own == names, [f"{guard.name} has {names}"], guard.user_stack
            )

        torch._dynamo.guards.install_guard(giver.source.make_guard(has_these_names))
    for name, value in (attributes | effects.store_attr_mutations.get(giver, {})).items():
        if name not in own and type(value) is not variables.DeletedVariable:
            effects.store_attr(taker, name, value)


# Activation checkpointing


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def checkpoint_of(pack_hook: Any) -> tuple[Any, bool] | None:
    """The call of `checkpoint` that a saved-tensor hook serves, and whether the hook is that of its recomputation."""
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    hook = inspect.unwrap(pack_hook)
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return (cells["frame"].cell_contents, False) if "frame" in cells else None


def reentrant_checkpoints() -> Iterator[tuple[Any, bool]]:
    """The context of each reentrant `checkpoint` that this call is within, and whether that is recomputing."""
    function: Any = getattr(sys.modules.get("torch.utils.checkpoint"), "CheckpointFunction", None)
    frame = function and sys._getframe()
    while frame is not None:
        if frame.f_code is function.forward.__code__ or frame.f_code is function.backward.__code__:
            context = frame.f_locals["ctx"]
            if hasattr(context, "inputs"):  # before that, PyTorch is only looking for the arguments' devices
                yield context, frame.f_code.co_name == "backward"
        frame = frame.f_back


def is_reentrant_argument(call: Any, value: object) -> bool:
    """True if the call is a reentrant one, and was given this in the place of a tensor."""
    return hasattr(call, "run_function") and any(each is value for each in call.inputs)


# FlopCounterMode, for the native module


def _flop_counters() -> list[Any]:
    """Those that are open. In PyTorch 2.4 a counter is its own dispatch mode."""
    kind = getattr(sys.modules.get("torch.utils.flop_counter"), "FlopCounterMode", ())
    modes = (getattr(mode, "counter", mode) for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack())
    return [counter for counter in modes if isinstance(counter, kind)]


def counts_flops() -> bool:
    return bool(_flop_counters())


def add_flops(name: str, flops: int) -> None:
    for counter in _flop_counters():
        for module in set(counter.mod_tracker.parents):
            counter.flop_counts[module][name] += flops


# Operators

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def schema_of(operator: Any) -> Any:
    return operator._schema


def call_composite_kernel(operator: Any, *arguments: Any) -> Any:
    return operator._op_dk(_COMPOSITE, *arguments)


def trace_through(operator: Any, kernel: Callable[..., Any]) -> None:
    """Gives a composite operator a Python kernel, unless it has one. Only tracing reads those."""
    if _COMPOSITE not in operator.py_kernels:
        operator.py_impl(_COMPOSITE)(kernel)


# Tensors


def version_of(tensor: Tensor) -> int:
    """The count of its edits in place."""
    return tensor._version


# Modules. The dicts are the module's own, and reading them is quicker than its attribute lookup.


SHARDED = "_is_fsdp_managed_module"  # in `vars(module)` if FSDP frees its parameters between calls
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"  # in `vars(module)`, which spares a call


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with None and with repeats."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside one of PyTorch's wrappers: for checkpointing, offloading, sharding, compiling or replicas."""
    children = module._modules
    if len(children) != 1:
        return None
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.optim.swa_utils.AveragedModel)):
        return children.get("module")
    name = next(iter(children))
    return children[name] if name in ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod") else None


MODULE_GLOBALS = vars(_module)
GLOBAL_HOOKS = tuple(f"_global_{way}{kind}_hooks" for way in ("forward", "backward") for kind in ("", "_pre"))


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


# What makes a module's call do more than run its class's `forward`. `is_plain` spells them out for the compiler.
CALL_CHANGERS = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "forward",
    "_compiled_call_impl",
)


def forward_hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def is_plain(module: nn.Module) -> bool:
    """True if calling the module would do nothing but run its class's `forward`, global hooks aside."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or "_compiled_call_impl" in state
    )


def state_to_pickle(module: nn.Module) -> dict[str, Any]:
    """What `Module.__getstate__` gives."""
    state = module.__dict__.copy()
    state.pop("_compiled_call_impl", None)
    return state


def call_before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """The hook gets the module, the state dict, the prefix and more."""
    module._register_load_state_dict_pre_hook(hook, with_module=True)
