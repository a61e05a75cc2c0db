"""The public names and signatures. `python -m tests.api.listing` adds new ones to the snapshot."""

import importlib
import inspect
import re
from pathlib import Path

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = ["opreg", *[f"opreg.{name}" for name in ("numpy", "numpy.linalg", "numpy.fft")]]
MODULES += [f"opreg.{name}" for name in ("testing", "onnx", "torch", "jax")]
# Users get these from opreg and never call them, so their constructors are free to change.
NOT_CALLED = {
    "Op",
    "Schema",
    "Tensor",
    "Graph",
    "Node",
    "Value",
    "BackendReport",
    "Fault",
    "OpReport",
}


def public_names(module):
    names = getattr(module, "__all__", None) or [n for n in vars(module) if not n.startswith("_")]
    return sorted(name for name in names if not inspect.ismodule(getattr(module, name)))


def parameters(function):
    """Names, kinds and defaults: what a caller can depend on."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def entries(name, thing):
    if not inspect.isclass(thing):
        yield name + (parameters(thing) if inspect.isfunction(thing) else "")
        return
    if not thing.__module__.startswith("opreg"):
        yield name
        return
    if issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-2])
        return
    yield name + ("" if thing.__name__ in NOT_CALLED else parameters(thing))
    own = [base for base in thing.__mro__ if base.__module__.startswith("opreg")]
    members = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    for key in sorted(key for key in members if not key.startswith("_")):
        member = getattr(thing, key, None)
        yield f"{name}.{key}" + (parameters(member) if inspect.isfunction(member) else "")


def listing():
    found = []
    for module in map(importlib.import_module, MODULES):
        for name in public_names(module):
            found += entries(f"{module.__name__}.{name}", getattr(module, name))
    return found


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(listing()) + "\n")
