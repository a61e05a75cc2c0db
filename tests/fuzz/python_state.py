"""Random programs over Python state, run plain and compiled.

A program has a few variables. Each has a *home* where it lives, a *kind* of value, a *route* by
which the function reaches it, and *writers* that change it. The two runs must agree in results, in
what they write and in the state that they leave, or else the compiled one must refuse a program
that stores a traced value in a bare array or reads data, and leave the state as it was.

    python -m tests.fuzz.python_state [programs] [first seed]
"""

import collections
import contextlib
import random
import sys
import warnings

import numpy as np

import opreg
from tests.pystate.twins import picture

PRELUDE = """
import collections, contextvars, dataclasses, functools, itertools, random, threading, types
import numpy as np, opreg
class Box: pass
class Slots: __slots__ = ("v",)
class Dict(dict): pass
@dataclasses.dataclass
class Record: v: object
class Property:
    v = property(lambda self: self.hidden, lambda self, value: setattr(self, "hidden", value))
class Forward:
    def __init__(self): vars(self)["inner"] = {}
    def __getattr__(self, name):
        if name not in self.inner: raise AttributeError(name)
        return self.inner[name]
    def __setattr__(self, name, value): self.inner[name] = value
def cell():
    v = None
    def get(): return v
    def put(value):
        nonlocal v
        v = value
    return get, put
def nest():
    box = Box(); box.layers = [None, {"k": Box()}]; return box
def call(fn): return fn()
KEY = "v"
"""

# How `@`, the holder, is made; how its value is read; and how `$` is stored there.
HOMES = {
    "global": (None, "@", "@ = $"),
    "global by name": (None, "globals()['@']", "globals()['@'] = $"),
    "cell": ("cell()", "@[0]()", "@[1]($)"),
    "attribute": ("Box()", "@.v", "@.v = $"),
    "attribute by name": ("Box()", "getattr(@, KEY)", "setattr(@, KEY, $)"),
    "vars": ("Box()", "vars(@)[KEY]", "@.__dict__[KEY] = $"),
    "slot": ("Slots()", "@.v", "@.v = $"),
    "property": ("Property()", "@.v", "@.v = $"),
    "__getattr__": ("Forward()", "@.v", "@.v = $"),
    "class": ("type('Config', (), {})", "@.v", "@.v = $"),
    "class of an object": ("type('Config', (), {})()", "@.v", "type(@).v = $"),
    "module": ("types.ModuleType('settings')", "@.v", "@.v = $"),
    "function": ("lambda: None", "@.v", "@.v = $"),
    "default": ("lambda v=None: v", "@()", "@.__defaults__ = ($,)"),
    "namespace": ("types.SimpleNamespace()", "@.v", "@.v = $"),
    "record": ("Record(None)", "@.v", "@.v = $"),
    "dict": ("{}", "@['v']", "@['v'] = $"),
    "dict by get": ("collections.defaultdict(int)", "@.get(KEY)", "@.update(v=$)"),
    "ordered dict": ("collections.OrderedDict()", "next(iter(@.values()))", "@[KEY] = $"),
    "attribute of a dict": ("Dict(a=1)", "@.v", "@.v = $"),
    "list": ("[None]", "@[0]", "@[0] = $"),
    "growing list": ("[]", "@[-1]", "@.append($)"),
    "deque": ("collections.deque(maxlen=2)", "@[-1]", "@.append($)"),
    "nest": ("nest()", "@.layers[1]['k'].v", "@.layers[1]['k'].v = $"),
    "thread local": ("threading.local()", "@.v", "@.v = $"),
    "context variable": ("contextvars.ContextVar('v')", "@.get()", "@.set($)"),
    "memoized": ("functools.lru_cache(Box)", "@().v", "@().v = $"),
}

# The first value; a number or an array made of `#`, the value; and the statements that change it.
KINDS = {
    "float": ("0.5", "#", ["$# * 0.5 + 1"]),
    "int": ("1", "#", ["$# + 1", "$2"]),
    "flag": ("True", "(2 if # else 3)", ["$not #", "$False"]),
    "text": ("'a'", "len(#)", ["$# + 'b'"]),
    "function": ("np.tanh", "#(x)", ["$np.sin", "$staticmethod(lambda x: x * 2)"]),
    "array": ("np.ones(3)", "#", ["#[1:] += 1", "$# * 2", "$np.zeros(3)"]),
    "element": ("np.ones(3)", "float(#[0])", ["#[0] += 1"]),
    "Tensor": ("opreg.tensor(np.ones(3))", "#", ["#[...] += 1", "$# * 2"]),
    "set": ("{1}", "len(#)", ["#.add(len(#) + 1)"]),
    "NumPy's generator": ("np.random.default_rng(0)", "#.normal()", ["#.random()"]),
    "Python's generator": ("random.Random(0)", "#.random()", ["#.seed(1)"]),
    "iterator": ("iter(range(10**6))", "next(#)", ["next(#)"]),
    "sum": ("0.0", "#", ["$# + x", "$x.sum()"]),
    "filled array": ("np.ones(3)", "#", ["#[...] = x"]),
}

ROUTES = {
    "itself": "{}",
    "a lambda": "call(lambda: {})",
    "a comprehension": "[{} for _ in range(1)][0]",
    "a generator": "next({} for _ in range(1))",
    "a partial": "functools.partial(call, lambda: {})()",
    "a helper": None,
    "a method": None,
    "an argument": None,
}
WRITERS = [
    "the caller",
    "the function, before",
    "the function, after",
    "a helper",
    "the first call",
]


class Doubling(opreg.Mode):
    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs) * 2 if op.name == "opreg::tanh" else op(*args, **kwargs)


class Program:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.features, self.top, self.before, self.terms, self.after = set(), [], [], [], []
        self.arguments, self.outside, self.values = [], [], []
        self.may_refuse = False
        for i in range(rng.randint(1, 3)):
            self._add(f"s{i}")
        # A container that it also has as a global needs a run of the plain function, which
        # cannot follow a trace that has advanced an iterator.
        self.may_refuse |= bool(self.arguments) and "iterator" in self.features
        self.dynamic, self.has_mode = rng.random() < 0.3, rng.random() < 0.3
        self.on_tensors = self.has_mode or rng.random() < 0.3
        self.features |= {"a mode"} if self.has_mode else set()
        # For each call: the size of `out`, whether the mode is on, and who writes ahead of it.
        self.calls = [
            (
                rng.choice([1, 1, 2]),
                rng.random() < 0.5,
                [w for w in self.outside if rng.random() < 0.4],
            )
            for _ in range(rng.choice([3, 7]))
        ]
        body = [
            "global s0, s1, s2",
            *self.before,
            f"y = np.tanh(x) + {' + '.join(f'x * {term}' for term in self.terms)}",
            "out[0] += y",
            *self.after,
            "return y * 2",
        ]
        header = f"def fn({', '.join(['x', 'out', *[f'{a}_' for a in self.arguments]])}):"
        self.source = "\n".join([*self.top, header, *[f"    {line}" for line in body]])

    def _add(self, name):
        rng = self.rng
        home, kind, route = (rng.choice(list(table)) for table in (HOMES, KINDS, ROUTES))
        (make, read, store), (first, use, changes) = HOMES[home], KINDS[kind]
        is_passed = route == "an argument" and make is not None
        inner = f"{name}_" if is_passed else name
        self.arguments += [name] * is_passed
        if make is not None and route not in ("a helper", "a method") and rng.random() < 0.5:
            self.before.append(f"local_{name} = {inner}")
            self.features.add("a local")
            inner = f"local_{name}"

        def statement(holder):
            change = rng.choice(changes).replace("#", read)
            return (store.replace("$", change[1:]) if change[0] == "$" else change).replace(
                "@", holder
            )

        self.top += [f"{name} = {make}", store.replace("@", name).replace("$", first)]
        self.values.append(read.replace("@", name))
        value = read.replace("@", inner)
        if route == "a helper":
            self.top.append(f"def read_{name}(): return {value}")
            value = f"read_{name}()"
        elif route == "a method":
            self.top.append(f"reader_{name} = type('Reader', (), {{'read': lambda _: {value}}})()")
            value = f"reader_{name}.read()"
        elif ROUTES[route]:
            value = ROUTES[route].format(value)
        self.terms.append(use.replace("#", value))
        writers = rng.sample(WRITERS, rng.choice([0, 1, 1, 1, 2]))
        for writer in writers:
            if writer == "the caller":
                self.outside.append(statement(name))
            elif writer == "a helper":
                self.top.append(f"def write_{name}(x):\n    global {name}\n    {statement(name)}")
                self.after.append(f"write_{name}(x)")
            elif writer == "the first call":
                self.top.append(f"first_{name} = [0]")
                self.before.append(f"if first_{name}: first_{name}.pop(); {statement(inner)}")
            else:
                (self.before if writer.endswith("before") else self.after).append(statement(inner))
        # The arrays in a container among the arguments are inputs, so `float` of one reads data.
        self.may_refuse |= kind == "filled array" or (kind == "element" and is_passed)
        self.features |= {home, kind, route, *writers}

    def run(self, wrap):
        """Yields a picture of all that is there before each call, and after it."""
        scope = {"__name__": "program"}
        exec(PRELUDE + self.source, scope)
        fn, hold = wrap(scope["fn"]), opreg.tensor if self.on_tensors else np.array

        def state(*more):
            values = [eval(value, scope) for value in self.values]
            left = [v.__length_hint__() for v in values if hasattr(v, "__next__")]
            values = [v for v in values if not hasattr(v, "__next__")]
            return picture([*more, *values], kinds=False), [type(v) for v in values], left

        for step, (size, is_on, writes) in enumerate(self.calls):
            x = scope["x"] = hold(np.arange(3.0) + step)
            out = hold(np.zeros((size, 3)))
            for write in writes:
                exec(write, scope)
            yield state(x, out)
            try:
                with Doubling() if self.has_mode and is_on else contextlib.nullcontext():
                    result = fn(x, out, *[scope[name] for name in self.arguments])
            except opreg.OpregError as error:
                yield Refused(str(error), state(x, out))
                return
            yield state(x, out, result)


Refused = collections.namedtuple("Refused", ["message", "state"])


def verdict(program):
    """ "right" or "refused". Anything else says what is wrong."""
    with warnings.catch_warnings(action="ignore"):
        want = list(program.run(lambda fn: fn))
        got = list(program.run(lambda fn: opreg.compile(fn, dynamic=program.dynamic)))
    if type(last := got[-1]) is Refused:
        if not program.may_refuse:
            return f"it refused: {last.message}"
        # Nothing can put an item back into an iterator.
        if got[:-1] == want[: len(got) - 1] and last.state[:2] == got[-2][:2]:
            return "refused"
    for step, (ours, theirs) in enumerate(zip(got, want, strict=False)):
        if ours != theirs:
            return f"in call {step // 2}, compiled\n  {ours}\nbut plain\n  {theirs}"
    return "right"


def campaign(seeds):
    """The count of each verdict and of each feature, and a report of each fault."""
    verdicts, features, faults = collections.Counter(), collections.Counter(), []
    for seed in seeds:
        program = Program(seed)
        try:
            found = verdict(program)
        except Exception as error:
            found = f"it crashed: {error!r}"
        features.update(program.features)
        verdicts[found if found in ("right", "refused") else "wrong"] += 1
        if found not in ("right", "refused"):
            faults.append(f"seed {seed}: {found}\n{program.source}\n{program.calls}\n")
    return verdicts, features, faults


if __name__ == "__main__":
    count, first = (*map(int, sys.argv[1:]), *(20_000, 0)[len(sys.argv) - 1 :])
    verdicts, _, faults = campaign(range(first, first + count))
    print(*faults[:8], dict(verdicts), sep="\n")
    sys.exit(bool(faults))
