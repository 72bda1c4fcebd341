"""Sees the PyTorch calls of a recorded model, and lets through only those that are known to be safe on padded rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spconv.pytorch._deploy import rowwise
from spconv.pytorch._deploy.aten import Call, tensors_in
from spconv.pytorch._torch_compat import TorchDispatchMode

if TYPE_CHECKING:
    from spconv.pytorch._deploy.recording import Recording

_READ_VALUES = {
    Tensor.numpy: "numpy()",
    Tensor.__array__: "numpy()",
    Tensor.tolist: "tolist()",
    Tensor.__dlpack__: "DLPack",
    Tensor.__float__: "float(), or item(),",
    Tensor.__index__: "a tensor as an integer, or item(),",
}
_READ_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class WatchMethods(TorchFunctionMode):
    """For the methods that hand out a tensor's memory, and so pass the dispatcher by."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        padding = self._recording.padding
        if func in _READ_VALUES and padding.is_from_input(args[0]):
            raise self._recording.refusal(_READ_VALUES[func])
        if func in _READ_LISTS:
            lists = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, (list, tuple))]
            if padding.is_from_input(lists):
                raise self._recording.refusal(f"{func.__name__}() of a list of tensors, which torch.stack can replace,")
        if func is Tensor.data_ptr and padding.sites_of(args[0]) is not None:
            raise self._recording.refusal("data_ptr(), as for a kernel of the model's own,")
        return func(*args, **(kwargs or {}))


class WatchOperators(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording, self._padding, self._fingerprint = recording, recording.padding, recording.fingerprint

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        recording, padding = self._recording, self._padding
        padded = [sites for tensor in tensors_in(call.arguments) if (sites := padding.sites_of(tensor)) is not None]
        self._check(call, {sites.counter for sites in padded})
        state = [tensor for tensor in call.written() if not self._fingerprint.was_made(tensor)]
        before = [] if recording.overwritten is None else [(tensor.detach(), tensor.clone()) for tensor in state]
        result = func(*args, **(kwargs or {}))
        if recording.overwritten is not None:
            recording.overwritten += before

        for tensor in rowwise.rows_of_result(call, result) if padded else ():
            if tensor.shape[:1] != (padded[0].rows,) or (call.name == "expand" and tensor.dim() != args[0].dim()):
                raise recording.refusal(str(func))
            padding.mark(tensor, padded[0])
        if padding.is_from_input(call.arguments):
            for tensor in (*tensors_in(result), *call.written()):
                padding.mark(tensor, None)
        is_copy = call.name == "clone" or (call.name == "_to_copy" and result.dtype in (torch.int32, torch.int64))
        if is_copy and padding.is_unedited_copy(args[0]):
            padding.note_copy(result)
        for tensor in call.written():
            padding.note_edit(tensor)

        self._note(call, result, bool(padded))
        if recording.lowering is not None:
            if state:
                raise ValueError(
                    f"{recording.place()}{func} changes a tensor that the model keeps between calls, which cannot be "
                    "exported: a file has no state"
                )
            recording.lowering.add_call(call, result, recording.place)
        return result

    def _check(self, call: Call, counters: set[str]) -> None:
        recording = self._recording
        recording.check_spares_points(call.arguments)
        if recording.device.type == "cuda" and _crosses_devices(call):
            raise ValueError(
                f"{recording.place()}{call.operator} copies between the host and the device, which cannot be captured "
                "or exported. Keep constants in a buffer of the model, and move results after the call"
            )
        if recording.device.type == "cuda" and self._keeps_state_on_host(call):
            raise ValueError(
                f"{recording.place()}{call.operator} changes a tensor or draws random numbers on the host, which a "
                "graph would do only once. Move it to the model's device"
            )
        if counters and call.name in ("bernoulli", "native_dropout"):
            raise ValueError(
                f"{recording.place()}{call.operator}, as in dropout during training, cannot be captured or exported. "
                "Call eval() on the model"
            )
        if call.name == "cat" and len(counters) > 1:
            raise recording.refusal(f"{call.operator} of several levels, which JoinLevels can replace,")
        if _waits(call, recording.device) or len(counters) > 1:
            raise recording.refusal(str(call.operator))
        if counters and not rowwise.is_rowwise(call, lambda tensor: self._padding.sites_of(tensor) is not None):
            raise recording.refusal(str(call.operator))

    def _keeps_state_on_host(self, call: Call) -> bool:
        if torch.Tag.nondeterministic_seeded in call.operator.tags:
            devices = [call.arguments.get("device"), *(tensor.device for tensor in tensors_in(call.arguments))]
            return not any(device is not None and device.type == "cuda" for device in devices)
        return any(tensor.is_cpu and not self._fingerprint.was_made(tensor) for tensor in call.written())

    def _note(self, call: Call, result: Any, is_padded: bool) -> None:
        if call.name == "lift_fresh":  # torch.tensor(...)
            self._fingerprint.note(call.operator, result.tolist(), result)
        elif call.name not in ("alias", "detach"):  # which PyTorch adds or omits as it sees fit
            # These two hold the number of rows, and the result's shape holds the rest of what they say.
            hidden = ("size", "N") if is_padded else ()
            arguments = {name: value for name, value in call.arguments.items() if name not in hidden}
            self._fingerprint.note(call.operator, arguments, result)


def _crosses_devices(call: Call) -> bool:
    kinds = {tensor.device.type for tensor in tensors_in(call.arguments)}
    if call.name == "lift_fresh":  # torch.tensor(...)
        return kinds != {"cpu"}
    if call.name == "_to_copy" and call.arguments["device"] is not None:
        kinds.add(call.arguments["device"].type)
    return call.name in ("_to_copy", "copy", "index") and len(kinds) > 1


def _waits(call: Call, device: torch.device) -> bool:
    """True if the host would have to read a tensor."""
    tensors = [tensor for tensor in tensors_in(call.arguments) if tensor.device == device]
    if call.name == "index":
        return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors[1:])
    return bool(tensors and _WAITING.intersection(call.operator.tags))
