"""Follows sample functions with the interpreter, and compares with what Python gives. Needs no PyTorch.

test_interpreter.py runs this file with each version of Python that it finds.
"""

import builtins
import math
import runpy
from pathlib import Path
from types import FunctionType, SimpleNamespace

SOURCE = Path(__file__).parents[3] / "python/spconv/pytorch/_fuse/interpreter.py"
SCALE = 3


def helper(a, b=2, /, c=3, *rest, d=4, **options):
    return a, b, c, rest, d, options


def arithmetic(a, b):
    results = [a + b, a - b, a * b, a / b, a // b, a % b, a**b, a & b, a | b, a ^ b, a << b, a >> b, -a, ~a, not a]
    a += b
    a *= b
    a -= 1
    a //= 2
    return results, a, (a < b, a <= b, a == b, a != b, a > b, a >= b), 0 < b < a, 5 < b < a, math.floor(a / 2) * SCALE


def branches(a, b):
    nothing = None if a > 3 else a
    found = [a and b, (a - a) and b, a or b, 0 or b, nothing is None, nothing is not None, a in (1, 7), b not in [1, 2]]
    if nothing is None and not b > 9:
        found.append(1)
    elif nothing is not None or a == 2:
        found.append(2)
    assert found, f"{found}"
    while b:
        b -= 1
        if b == 1:
            continue
        found.append(b if b is not None else a)
    return found


def loops(a, b):
    found = []
    for i, (j, k) in enumerate(zip(range(a), range(b, 20), strict=False)):
        for m in range(j):
            if m == 2:
                break
            found.append((i, k, m))
        else:
            found.append(None)
    for i in range(a):
        if i == 4:
            return found, i
    return found


def containers(a, b):
    items = [a, b, *range(3), *(a, b)]
    first, *middle, last = items
    a, b = b, a
    a, b, first = first, a, b
    a, b, first, last = last, a, b, first
    items[0], items[-1] = items[-1], items[0]
    items[1] += 5
    table = {"a": a, "b": b}
    table["a"] *= 2
    both = {**table, a: b, **{"c": 1}}
    del middle
    return items[1:], items[:a], items[::-1], items[b:a:2], (*items, 1), both, first, last, [1, 2, 3], {}


def comprehensions(a, b):
    i = "kept"
    squares = [i * j for i in range(a) if i % 2 for j in range(b)]
    table = {f"k{i}": [i + j + b for j in range(2)] for i in range(3)}
    late = [lambda: i for i in range(3)]  # noqa: B023
    sums = sum(i * a for i in range(b)), tuple(i for i in squares), all(i for i in squares), any(i > 3 for i in squares)
    sums += (list(i for i in range(a)), -1, "", True, False)  # noqa: C400
    return i, squares, table, [f() for f in late], sums


def calls(a, b):
    extra, options = (5, 6), {"e": 7}
    upper = "x".upper
    plain = helper(a), helper(a, b, d=1), helper(a, c=b, e=2), upper(), ["a", "b"]
    return plain, helper(*extra), helper(a, *extra, 8, **options), helper(a, d=2, **options), "{}".format(*extra)


def functions(a, b):
    count = 0

    def add(step: int = b, *, times=2) -> int:
        nonlocal count
        count += step * times + a
        return count

    def twice(function):
        return lambda *args, **kwargs: (function(*args, **kwargs), function(*args, **kwargs))

    @twice
    def each(limit):
        def odd():
            for i in range(limit):
                if i % 2:
                    yield i + count

        return list(odd())

    return add(), add(1, times=3), each(a), (total := count + 1), total


def strings(a, b):
    return f"{a}", f"{a:03d}{'b'!r}{a!s:>{b}}{'é'!a}", "%s-%s" % (a, b)  # noqa: UP031


def attributes(a, b):
    box = SimpleNamespace(value=a)
    box.value += b
    box.other = box.more = [box.value]
    box.other.append(box.value)
    return box


def nonlocal_sample():
    state = 1

    def reads(a, b):
        return a + state

    def writes(a, b):
        nonlocal state
        state += 1

    return reads, writes


def catches(a, b):
    try:
        return a
    except KeyError:
        return b


def enters(a, b):
    with a:
        return b


def assigns_a_global(a, b):
    global SCALE
    SCALE = a


def imports(a, b):
    import os

    return os


def raises(a, b):
    assert a < 0, "negative"


def matches(a, b):
    match a:
        case [_]:
            return b


def defines_a_class(a, b):
    class Local:
        pass


def reads_too_soon(a, b):
    if a < 0:
        c = 1
    return c


def repeats_a_keyword(a, b):
    return helper(a, d=1, **{"d": 2})


def unpacks_too_many(a, b):
    a, b = range(3)
    return a, b


READS, WRITES = nonlocal_sample()
FOLLOWED = [arithmetic, branches, loops, containers, comprehensions, calls, functions, strings, attributes, READS]
REFUSED = [WRITES, catches, enters, assigns_a_global, imports, raises, matches, defines_a_class, reads_too_soon]
REFUSED += [repeats_a_keyword, unpacks_too_many]


def check():
    source = runpy.run_path(str(SOURCE))

    class Plain(source["Interpreter"]):
        """Does with each value what Python does."""

        outside = staticmethod(lambda value, name: value)
        load_global = staticmethod(lambda f, name: f.__globals__.get(name, getattr(builtins, name, None)))
        load_nonlocal = staticmethod(lambda cell, name: cell.cell_contents)
        operate = staticmethod(lambda function, *operands: function(*operands))
        same = staticmethod(lambda a, b: a is b)
        attribute, assign, truth, iterate = getattr, setattr, bool, iter

        def call(self, function, args, kwargs):
            if isinstance(function, FunctionType):
                return self.enter(function, args, kwargs, is_own=True)
            return function(*args, **kwargs)

    for function in FOLLOWED:
        for args in ((7, 3), (2, 1), (0, 4)):
            actual, expected = Plain().call(function, args, {}), function(*args)
            assert repr(actual) == repr(expected), f"{function.__name__}{args} gave {actual}, not {expected}"
    for function in REFUSED:
        try:
            Plain().call(function, (7, 3), {})
        except source["Unprovable"]:
            continue
        raise AssertionError(f"{function.__name__} was not refused")
    assert (SCALE, READS(0, 0)) == (3, 1)


if __name__ == "__main__":
    check()
