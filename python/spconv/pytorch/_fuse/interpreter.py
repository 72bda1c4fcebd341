"""Follows Python bytecode without running it. An instruction that is not listed here is refused.

This file keeps the stack, the variables and the jumps. Whatever touches a value is left to a subclass. It is the only
file that depends on the version of Python, and it imports nothing of ours, so that its tests run on any version.
"""

from __future__ import annotations

import abc
import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from types import CellType, CodeType, FunctionType
from typing import Any

TESTED_VERSIONS = ((3, 10), (3, 11), (3, 12), (3, 13), (3, 14), (3, 15))
_MOST_INSTRUCTIONS = 1_000_000
_ITERATOR_SLOTS = 2 if sys.version_info >= (3, 15) else 1
_NULL: Any = object()  # an empty slot, on the stack or among the variables

# The operator's sign, its name in `operator`, and the name of its instruction in Python 3.10.
_ARITHMETIC = (
    *(("+", "add", "ADD"), ("-", "sub", "SUBTRACT"), ("*", "mul", "MULTIPLY"), ("/", "truediv", "TRUE_DIVIDE")),
    *(("//", "floordiv", "FLOOR_DIVIDE"), ("%", "mod", "MODULO"), ("**", "pow", "POWER"), ("&", "and", "AND")),
    *(("@", "matmul", "MATRIX_MULTIPLY"), ("|", "or", "OR"), ("^", "xor", "XOR"), ("<<", "lshift", "LSHIFT")),
    (">>", "rshift", "RSHIFT"),
)
_BINARY = {
    key: getattr(operator, f"__{prefix}{name}__")
    for sign, name, old in _ARITHMETIC
    for key, prefix in ((sign, ""), (f"{sign}=", "i"), (f"BINARY_{old}", ""), (f"INPLACE_{old}", "i"))
}
IN_PLACE = frozenset(_BINARY[f"{sign}="] for sign, _, _ in _ARITHMETIC)
_BINARY |= {"[]": operator.getitem, "BINARY_SUBSCR": operator.getitem, "==": operator.eq, "!=": operator.ne}
_BINARY |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_UNARY: dict[str, Callable[[Any], Any]] = {"UNARY_NEGATIVE": operator.neg, "UNARY_INVERT": operator.invert}
_CONVERSIONS: dict[int, Callable[[Any], str]] = {1: str, 2: repr, 3: ascii}
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any, list, set, None, "", True, False, -1)
_FUNCTION_PARTS = {8: "closure", 4: "annotations", 2: "keyword_defaults", 1: "defaults"}
_REASONS = {
    "STORE_GLOBAL": "assigns a global variable",
    "IMPORT_NAME": "imports a module",
    "LOAD_SUPER_ATTR": "calls super",
    "RAISE_VARARGS": "raises an exception",
}


class Unprovable(Exception):
    """Says what a forward does that is not understood."""


class Interpreter(abc.ABC):
    def __init__(self) -> None:
        self.instructions_left = _MOST_INSTRUCTIONS
        self.own_cells: dict[int, CellType] = {}  # by id; the followed code made them

    @abc.abstractmethod
    def outside(self, value: Any, name: str) -> Any:
        """What stands on the stack for a value that existed before the call."""

    @abc.abstractmethod
    def load_global(self, function: FunctionType, name: str) -> Any: ...

    @abc.abstractmethod
    def load_nonlocal(self, cell: CellType, name: str) -> Any: ...

    @abc.abstractmethod
    def attribute(self, owner: Any, name: str) -> Any: ...

    @abc.abstractmethod
    def assign(self, owner: Any, name: str, value: Any) -> None: ...

    @abc.abstractmethod
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A function of `operator`, or `slice`, `format`, `str`, `repr` or `ascii`."""

    @abc.abstractmethod
    def truth(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def same(self, a: Any, b: Any) -> bool: ...

    @abc.abstractmethod
    def iterate(self, value: Any) -> Iterator[Any]: ...

    def enter(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], is_own: bool) -> Any:
        """Follows a call. `is_own` says that the followed code made the function, and so its defaults."""
        if sys.implementation.name != "cpython" or sys.version_info[:2] not in TESTED_VERSIONS:
            raise Unprovable("runs on a version of Python whose bytecode is not known")
        code = function.__code__
        if any(i.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH") for i in _instructions(code)):
            raise Unprovable("has a try or with statement")
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise Unprovable("is asynchronous")
        if set(code.co_freevars) & {*code.co_varnames, *code.co_cellvars}:
            raise Unprovable("gives one name to two variables")

        def default(value: Any) -> Any:
            return value if is_own else self.outside(value, "a default argument")

        # A bare twin, since `inspect` believes what a decorator says about a function.
        twin = FunctionType(code, {}, None, tuple(map(default, function.__defaults__ or ())), function.__closure__)
        twin.__kwdefaults__ = {name: default(value) for name, value in (function.__kwdefaults__ or {}).items()}
        bound = inspect.signature(twin).bind(*args, **kwargs)
        bound.apply_defaults()
        variables = {name if name in code.co_varnames else ".0": value for name, value in bound.arguments.items()}
        variables.update(zip(code.co_freevars, function.__closure__ or (), strict=True))
        frame = _Frame(self, function, variables)
        if code.co_flags & inspect.CO_GENERATOR:
            return frame.run()
        next(frame.run(), None)
        return frame.result


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


class _Frame:
    def __init__(self, interpreter: Interpreter, function: FunctionType, variables: dict[str, Any]) -> None:
        self.interpreter, self.function, self.variables = interpreter, function, variables
        self.stack: list[Any] = []
        self.keywords: tuple[str, ...] = ()
        self.result: Any = None
        if sys.version_info < (3, 11):
            for name in function.__code__.co_cellvars:
                self.make_cell(name)

    def run(self) -> Generator[Any, None, None]:
        instructions = _instructions(self.function.__code__)
        position = {instruction.offset: at for at, instruction in enumerate(instructions)}
        at = 0
        while True:
            self.interpreter.instructions_left -= 1
            if self.interpreter.instructions_left < 0:
                raise Unprovable("takes too many steps")
            instruction = instructions[at]
            name, at = instruction.opname, at + 1
            if name in ("RETURN_VALUE", "RETURN_CONST"):
                self.result = self.stack.pop() if name == "RETURN_VALUE" else instruction.argval
                return
            if name == "YIELD_VALUE":
                yield self.stack.pop()
                self.stack.append(None)
            elif "JUMP" in name or name == "FOR_ITER":
                at = position[instruction.argval] if self.jumps(name) else at
            else:
                self.execute(name, instruction.arg or 0, instruction.argval, instruction.argrepr)

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def load(self, name: str) -> Any:
        if (value := self.variables.get(name, _NULL)) is _NULL:
            raise Unprovable(f"reads {name} before it has a value")
        return value

    def make_cell(self, name: str) -> None:
        value = self.variables.get(name, _NULL)
        cell = self.variables[name] = CellType() if value is _NULL else CellType(value)
        self.interpreter.own_cells[id(cell)] = cell

    def jumps(self, name: str) -> bool:
        interpreter, stack = self.interpreter, self.stack
        if name in ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"):
            return True
        match name.replace("_FORWARD", "").replace("_BACKWARD", ""):
            case "FOR_ITER":
                stack.append(next(stack[-_ITERATOR_SLOTS], _NULL))
                is_done = stack[-1] is _NULL
                if is_done and sys.version_info < (3, 12):  # later, the instructions at the target do this
                    self.pop(2)
                return is_done
            case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
                return interpreter.truth(stack.pop()) == name.endswith("TRUE")
            case "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
                return interpreter.same(stack.pop(), None) != name.endswith("NOT_NONE")
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                if interpreter.truth(stack[-1]) == ("TRUE" in name):
                    return True
                stack.pop()
                return False
        raise Unprovable(f"has the instruction {name}")

    def execute(self, name: str, number: int, argument: Any, text: str) -> None:
        interpreter, stack, variables, pop = self.interpreter, self.stack, self.variables, self.pop
        push, operate = stack.append, interpreter.operate
        match name:
            case "NOP" | "RESUME" | "EXTENDED_ARG" | "PRECALL" | "NOT_TAKEN" | "COPY_FREE_VARS" | "GEN_START":
                pass

            # The stack
            case "POP_TOP":
                pop(1)
            case "END_FOR":
                pop(2 if sys.version_info < (3, 13) else 1)
            case "POP_ITER":
                pop(_ITERATOR_SLOTS)
            case "PUSH_NULL" | "RETURN_GENERATOR":
                push(_NULL)
            case "COPY" | "DUP_TOP":
                push(stack[-max(number, 1)])
            case "DUP_TOP_TWO":
                stack.extend(stack[-2:])
            case "SWAP":
                stack[-1], stack[-number] = stack[-number], stack[-1]
            case "ROT_TWO" | "ROT_THREE" | "ROT_FOUR":
                stack.insert(len(stack) - {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}[name], stack.pop())

            # Variables
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                push(argument)
            case "LOAD_COMMON_CONSTANT":
                constant = _COMMON_CONSTANTS[number]
                push(interpreter.outside(constant, getattr(constant, "__name__", "")))
            case "LOAD_ASSERTION_ERROR":
                push(interpreter.outside(AssertionError, "AssertionError"))
            case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_BORROW" | "LOAD_CLOSURE":
                push(self.load(argument))
            case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW":
                stack.extend(map(self.load, argument))
            case "LOAD_FAST_AND_CLEAR":
                push(variables.pop(argument, _NULL))
            case "STORE_FAST":
                variables[argument] = stack.pop()
            case "STORE_FAST_STORE_FAST":
                variables[argument[0]], variables[argument[1]] = stack.pop(), stack.pop()
            case "STORE_FAST_LOAD_FAST":
                variables[argument[0]] = stack.pop()
                push(self.load(argument[1]))
            case "DELETE_FAST":
                del variables[argument]
            case "MAKE_CELL":
                self.make_cell(argument)
            case "LOAD_DEREF":
                cell = variables[argument]
                is_own = id(cell) in interpreter.own_cells
                push(cell.cell_contents if is_own else interpreter.load_nonlocal(cell, argument))
            case "STORE_DEREF":
                if id(variables[argument]) not in interpreter.own_cells:
                    raise Unprovable("assigns a nonlocal variable")
                variables[argument].cell_contents = stack.pop()
            case "LOAD_GLOBAL":
                if sys.version_info >= (3, 11) and number & 1:
                    push(_NULL)  # from 3.13 it belongs above the value, which makes no difference to `call`
                push(interpreter.load_global(self.function, argument))

            # Attributes and items
            case "LOAD_ATTR" | "LOAD_METHOD":
                push(interpreter.attribute(stack.pop(), argument))
                if name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and number & 1):
                    push(_NULL)
            case "STORE_ATTR":
                interpreter.assign(stack.pop(), argument, stack.pop())
            case "BINARY_SLICE":
                owner, start, stop = pop(3)
                push(operate(operator.getitem, owner, operate(slice, start, stop)))
            case "STORE_SUBSCR":
                value, owner, key = pop(3)
                operate(operator.setitem, owner, key, value)

            # Operators
            case "BINARY_OP" | "COMPARE_OP":
                result = operate(_BINARY[text if name == "BINARY_OP" else argument], *pop(2))
                push(interpreter.truth(result) if text.startswith("bool(") else result)
            case _ if name in _BINARY:
                push(operate(_BINARY[name], *pop(2)))
            case _ if name in _UNARY:
                push(operate(_UNARY[name], stack.pop()))
            case "TO_BOOL" | "UNARY_NOT":
                push(interpreter.truth(stack.pop()) == (name == "TO_BOOL"))
            case "IS_OP":
                push(interpreter.same(*pop(2)) != number)
            case "CONTAINS_OP":
                push(interpreter.truth(operate(operator.contains, stack.pop(), stack.pop())) != number)

            # Strings
            case "FORMAT_VALUE" | "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
                layout = stack.pop() if number & 4 or name == "FORMAT_WITH_SPEC" else ""
                value = operate(_CONVERSIONS[number & 3], stack.pop()) if number & 3 else stack.pop()
                push(operate(format, value, layout))
            case "CONVERT_VALUE":
                push(operate(_CONVERSIONS[number], stack.pop()))
            case "BUILD_STRING":
                push("".join(pop(number)))

            # Containers
            case "BUILD_TUPLE" | "BUILD_LIST":
                push(tuple(pop(number)) if name == "BUILD_TUPLE" else pop(number))
            case "BUILD_SLICE":
                push(operate(slice, *pop(number)))
            case "BUILD_MAP":
                items = pop(2 * number)
                push(self.update({}, zip(items[::2], items[1::2], strict=True)))
            case "BUILD_CONST_KEY_MAP":
                push(self.update({}, zip(stack.pop(), pop(number), strict=True)))
            case "MAP_ADD":
                key, value = pop(2)
                self.update(stack[-number], [(key, value)])
            case "DICT_UPDATE" | "DICT_MERGE":
                items = self.items(stack.pop())
                if name == "DICT_MERGE" and any(key in stack[-number] for key, _ in items):
                    raise Unprovable("passes a keyword twice")
                self.update(stack[-number], items)
            case "LIST_APPEND" | "LIST_EXTEND":
                items = pop(1) if name == "LIST_APPEND" else list(interpreter.iterate(stack.pop()))
                stack[-number].extend(items)
            case "LIST_TO_TUPLE" | "CALL_INTRINSIC_1" if "LIST_TO_TUPLE" in name + text:
                push(tuple(stack.pop()))
            case "GET_ITER":
                stack.extend([interpreter.iterate(stack.pop())] * _ITERATOR_SLOTS)
            case "UNPACK_SEQUENCE":
                items = list(islice(interpreter.iterate(stack.pop()), number + 1))
                if len(items) != number:
                    raise Unprovable("unpacks the wrong number of values")
                stack.extend(reversed(items))
            case "UNPACK_EX":
                items = list(interpreter.iterate(stack.pop()))
                start, stop = number & 255, len(items) - (number >> 8)
                if stop < start:
                    raise Unprovable("unpacks the wrong number of values")
                stack.extend(reversed([*items[:start], items[start:stop], *items[stop:]]))

            # Calls and functions
            case "KW_NAMES":
                self.keywords = self.function.__code__.co_consts[number]
            case "CALL" | "CALL_KW" | "CALL_METHOD" | "CALL_FUNCTION" | "CALL_FUNCTION_KW":
                keywords, self.keywords = stack.pop() if name.endswith("KW") else self.keywords, ()
                kwargs = dict(zip(keywords, pop(len(keywords)), strict=True))
                self.call(pop(number - len(keywords)), kwargs, 1 if "FUNCTION" in name else 2)
            case "CALL_FUNCTION_EX":
                keyed = stack.pop() if number & 1 or sys.version_info >= (3, 14) else _NULL
                kwargs = {} if keyed is _NULL else dict(self.items(keyed))
                self.call(list(interpreter.iterate(stack.pop())), kwargs, 1 if sys.version_info < (3, 11) else 2)
            case "MAKE_FUNCTION":
                code = pop(2 if sys.version_info < (3, 11) else 1)[0]
                parts = {part: stack.pop() for bit, part in _FUNCTION_PARTS.items() if number & bit}
                push(self.make_function(code, **parts))
            case "SET_FUNCTION_ATTRIBUTE":
                value, old = pop(2)
                parts = {"closure": old.__closure__, "keyword_defaults": old.__kwdefaults__}
                parts |= {"defaults": old.__defaults__, _FUNCTION_PARTS.get(number, "annotations"): value}
                push(self.make_function(old.__code__, **parts))
            case _:
                raise Unprovable(_REASONS.get(name, f"has the instruction {name}"))

    def items(self, mapping: Any) -> list[tuple[Any, Any]]:
        keys = self.interpreter.iterate(self.interpreter.call(self.interpreter.attribute(mapping, "keys"), (), {}))
        return [(key, self.interpreter.operate(operator.getitem, mapping, key)) for key in keys]

    def update(self, target: dict[Any, Any], items: Any) -> dict[Any, Any]:
        for key, value in items:
            self.interpreter.operate(operator.setitem, target, key, value)
        return target

    def call(self, args: list[Any], kwargs: dict[str, Any], slots: int) -> None:
        """Of the two slots under the arguments, one is empty or the second is a first argument."""
        function, *first = (value for value in self.pop(slots) if value is not _NULL)
        self.stack.append(self.interpreter.call(function, (*first, *args), kwargs))

    def make_function(
        self, code: CodeType, closure: Any = None, defaults: Any = None, keyword_defaults: Any = None, **_: Any
    ) -> FunctionType:
        closure = closure or tuple(CellType() for _ in code.co_freevars)  # until an instruction sets it
        function = FunctionType(code, self.function.__globals__, None, defaults, closure)
        function.__kwdefaults__ = keyword_defaults
        return function
