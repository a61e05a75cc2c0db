"""The ops that stand for leaves in nodes, and how a saved graph finds them again."""

from __future__ import annotations

import contextlib
import importlib
import types
import zlib
from typing import Any

import numpy as np

from opreg._core import Op, Tensor, wrap
from opreg._core.impls import Impl, in_force
from opreg._core.pytree import Tree, flatten
from opreg._core.registry import find, lock
from opreg._core.results import is_array
from opreg._core.schema_info import info_of, map_leaves, tensors_in
from opreg._core.signatures import check_impl
from opreg._core.stack import grad_enabled, setting
from opreg._errors import UnknownOpError, UnsupportedError
from opreg._leaves.body import BODIES, Body
from opreg._leaves.calls import Given, Layout
from opreg._leaves.parameter_lifting import LiftedParameters
from opreg._leaves.rivals import serving
from opreg._schema import parse_schema

_NAMED: Any = (np.ufunc, type(np.sum), types.BuiltinFunctionType, types.ModuleType)


class Variant(Op):
    _leaf = True

    def __init__(self, body: Body, layout: Layout, schema: str, effectful: bool) -> None:
        super().__init__(parse_schema(schema), effectful)
        self._leaf_body, self._call_layout = body, layout
        self._site = body.declaration._site
        self._own = Impl("Composite", self._composite), Impl("CPU", self._kernel)
        for impl in self._own:
            impl.site = self._site
        for impl in in_force(body.declaration._records, None):
            check_impl(self.schema, impl)
        self._follow()
        body.declaration._followers.add(self)

    def _follow(self) -> None:
        """Takes the impls of its name. A body that needed an Abstract impl is a CPU kernel."""
        impls = in_force(self._leaf_body.declaration._records, None)
        is_kernel = any(impl.key == "Abstract" for impl in impls)
        self._install([*self._own[: 1 + is_kernel], *[serving(self._leaf_body, i) for i in impls]])

    def _python_of(self, key: str) -> Any:
        is_body = self._impl(key) in self._own
        return self._leaf_body.fn if is_body else super()._python_of(key)

    def _composite(self, /, *args: Any, **kwargs: Any) -> Any:
        values = info_of(self).join(args, kwargs)
        is_real = all(tensor._buffer is not None for tensor in tensors_in(values))
        return _packed(self._leaf_body.run(self._call_layout, values, is_real))

    def _kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        info = info_of(self)
        values = info.join(args, kwargs)
        shared = {i for role in info.returns for i in role.sources} | set(info.written_at)
        for i in set(info.tensor_at) - shared:
            values[i] = map_leaves(_read_only, values[i], np.ndarray)
        for i in range(len(args) - len(self._call_layout.paths), len(args)):
            values[i] = wrap(values[i])
        with setting(grad_enabled, None):
            result = _packed(self._leaf_body.run(self._call_layout, values, is_real=True))
            return map_leaves(lambda tensor: tensor.numpy(), result, Tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        """An object goes by value, and a function by name, as ops do."""
        body = self._leaf_body
        if isinstance(body.fn, types.FunctionType):
            return _function_variant, (body.declaration._site.module, leaf_key(self))
        return variant, (body, self._call_layout, str(self.schema), self.effectful)


def _read_only(array: Any) -> Any:
    """So that a write that the schema does not show fails, and is not lost."""
    view = array.view()
    view.flags.writeable = False
    return view


def _packed(result: Any) -> Any:
    arrays = tuple(filter(is_array, flatten(result)[0]))
    return arrays[0] if len(arrays) == 1 else arrays or None


def variant(body: Body, layout: Layout, schema: str, effectful: bool) -> Op:
    with lock:
        key = (layout, schema, effectful)
        op = body.variants.get(key)
        if op is None:
            op = body.variants[key] = Variant(body, layout, schema, effectful)
        return op


def _fingerprint(body: Body) -> int:
    """Tells apart the bodies of one name: two layers of one class, with other settings."""
    total, held = 0, LiftedParameters(body.fn)
    for path, value in held.settings + [(path, _code_of(item)) for path, item in held.others]:
        data = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
        total = zlib.crc32(data, zlib.crc32(repr(path).encode(), total))
    return total


def _code_of(item: Any) -> Any:
    """What tells one activation function, or one class of layer, from another."""
    item = item.__func__ if isinstance(item, types.MethodType) else item
    item = item.__code__ if isinstance(item, types.FunctionType) else item
    if isinstance(item, types.CodeType):
        inner = [_code_of(c) if isinstance(c, types.CodeType) else c for c in item.co_consts]
        return item.co_code, item.co_names, [c for c in inner if type(c) is not frozenset]
    if isinstance(item, Op):
        return item.name
    return type(item).__name__, item.__name__ if isinstance(item, _NAMED) else None


def leaf_key(op: Op) -> dict[str, Any]:
    """Plain data from which `leaf_op` makes this variant again, where its leaf is defined."""
    assert isinstance(op, Variant)
    body = op._leaf_body
    return {
        "schema": str(op.schema),
        "effectful": op.effectful,
        "given": [
            [g.name, g.by_keyword, _encode(g.tree), list(g.types)] for g in op._call_layout.given
        ],
        "settings": _fingerprint(body),
        "alone": len(set(map(_fingerprint, BODIES[body.name]))) == 1,
    }


def leaf_op(key: dict[str, Any]) -> Op:
    schema = parse_schema(key["schema"])
    name = schema.full_name
    given = tuple(Given(a, bool(b), _decode(c), tuple(d)) for a, b, c, d in key["given"])
    wanted = [argument.name for argument in schema.arguments]
    found: dict[int, tuple[Body, Layout]] = {}
    for body in BODIES.get(name, ()):
        layout = Layout(given, tuple(LiftedParameters(body.fn).tensors))
        if body.declaration is find(name) and [a[0] for a in layout.arguments()] == wanted:
            found[_fingerprint(body)] = body, layout
    # Where a name has one body, that body serves, whatever its settings.
    only = next(iter(found)) if key["alone"] and len(found) == 1 else None
    if (chosen := found.get(key["settings"] if only is None else only)) is None:
        raise UnknownOpError(
            f"no leaf here is the {schema} of this graph, with the same settings. Make it with "
            "opreg.leaf first, and keep it."
        )
    return variant(*chosen, key["schema"], bool(key["effectful"]))


def _encode(tree: Any) -> Any:
    if tree is None:
        return None
    if tree.kind not in (tuple, list, dict) or not all(type(k) is str for k in tree.keys or ()):
        raise UnsupportedError(
            f"a leaf that takes arrays in a {tree.kind.__name__} cannot be saved. Use tuples, "
            "lists, and dicts with string keys."
        )
    return [tree.kind.__name__, list(tree.keys or ()), list(map(_encode, tree.children))]


def _decode(data: Any) -> Tree | None:
    if data is None:
        return None
    kind = {"tuple": tuple, "list": list, "dict": dict}[data[0]]
    return Tree(kind, tuple(data[1]) if kind is dict else None, tuple(map(_decode, data[2])))


def _function_variant(module: str | None, key: dict[str, Any]) -> Op:
    if module not in (None, "__main__"):
        with contextlib.suppress(ImportError):
            importlib.import_module(str(module))
    return leaf_op(key)
