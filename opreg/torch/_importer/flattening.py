"""From FX graphs to Steps. Nothing runs yet, so one pass finds every op that is not supported."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import opreg.numpy as xp
from opreg._core import hooks
from opreg._core.schema_info import leaves
from opreg._ops.strided import restride
from opreg._ops.writes import assign
from opreg.torch._exporting import CHECK_APART
from opreg.torch._importer import state
from opreg.torch._importer.expansion import expand, pure_form
from opreg.torch._importer.rules import FUNCTIONS, RULES, Rule
from opreg.torch._importer.sizes import Sizes
from opreg.torch._importer.steps import Step, always_views, is_view, memory_order
from opreg.torch._packed import replays
from opreg.torch._private import OpOverload, schema_of

aten = torch.ops.aten
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = torch.__path__[0]
_SURELY_VIEWS = (
    *("aten::view", "aten::view_as"),
    *("aten::view_as_real", "aten::view_as_complex", "aten::_conj"),
)
_ORDERING = ("aten::contiguous", "aten::ravel")
# The program's own strides answer these, since a graph's arrays may lie in any order.
_ABOUT_LAYOUT = (
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
    aten.sym_is_contiguous.default,
)
BY_FLATTENING = (*_ABOUT_LAYOUT, aten.as_strided.default)


class Flattener:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.sizes = Sizes(self.add)
        self.missing: dict[str, list[str]] = {}  # Each unsupported op, with the lines that call it.
        self._name = self._source = ""
        self._no_grad = False
        self._open: list[Any] = []  # The ops whose expansions are being read.

    def add(
        self, fn: Callable[..., Any] | None, args: Any = (), like: Any = None, **ties: Any
    ) -> Step:
        step = Step(
            fn, args, like, name=self._name, source=self._source, no_grad=self._no_grad, **ties
        )
        self.steps.append(step)
        self.sizes.steps.append(step)
        return step

    def write(self, target: Step, value: Any) -> Step:
        return self.add(_write, (target, value), target.like, base=target, writes=[target])

    def inline(self, module: Any, inputs: Sequence[Any]) -> Any:
        """Adds the Steps of a graph module, and gives its outputs."""
        values: dict[Any, Any] = {}
        remaining = iter(inputs)
        for node in module.graph.nodes:
            args, kwargs = _resolved((node.args, node.kwargs), values)
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "output":
                break
            else:
                if not self._open:
                    self._name, self._source = str(node.target), _line_of(node) or self._source
                values[node] = self._call(node.target, args, kwargs, node.meta.get("val"))
        return args[0]

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        constant = state.constant(value)
        return self.add(lambda: xp.asarray(constant), (), value)

    def _call(self, target: Any, args: Any, kwargs: dict[str, Any], like: Any) -> Any:
        if target is operator.getitem:
            if not isinstance(args[0], Step):
                return args[0][args[1]]
            return self.add(target, args, like, base=args[0])
        if target is CHECK_APART:  # A graph has guards of its own for that.
            return None
        if isinstance(target, OpOverload):
            return self._op(target, _bound(target, args, kwargs), like)
        if target in FUNCTIONS:
            return self.add(FUNCTIONS[target], args, like)
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            outer, self._no_grad = self._no_grad, not args[0]
            outputs = self.inline(args[1], args[2:])
            self._no_grad = outer
            return outputs
        if target is torch.ops.higher_order.wrap_with_autocast:
            return self.inline(args[4], args[5:])  # Each result's dtype already shows the cast.
        if target is torch.ops.higher_order.with_effects:  # A graph keeps effects in order.
            several = len(schema_of(args[1]).returns) > 1
            result = self._call(args[1], args[2:], kwargs, like[1:] if several else like[-1])
            if not several:
                return None, result
            return None, *[
                self._call(operator.getitem, (result, i), {}, each)
                for i, each in enumerate(like[1:])
            ]
        name = getattr(target, "__name__", str(target))
        if name == "auto_functionalized_v2" and args[0] in replays and _writes_whole(kwargs):
            return self.add(partial(_on_copies, args[0]), [kwargs], like)
        return self._refuse(str(args[0]) if name.startswith("auto_functionalized") else name, like)

    def _refuse(self, what: str, like: Any) -> Step:
        self.missing.setdefault(what, []).append(self._source)
        return Step(None, (), like)

    def _op(self, op: Any, values: list[Any], like: Any) -> Any:
        arguments = schema_of(op).arguments
        named = {a.name: value for a, value in zip(arguments, values, strict=True)}
        written = [named[a.name] for a in arguments if a.alias_info and a.alias_info.is_write]
        if (replay := replays.get(op)) is not None:
            return self.add(replay, values, like, writes=leaves(written, Step))
        if op in _ABOUT_LAYOUT:
            return self.add(lambda answer: answer, [self.sizes.value(like)], like)
        if op is aten.as_strided.default:
            return self._as_strided(like, *values)
        rule, option = RULES.get(op.name()), None
        if rule is not None and not (option := rule.unless and rule.unless(named)):
            return self._apply(
                rule, op, values, like, rule.writes(named) if rule.writes else written
            )
        if option is None and len(written) == 1 and (pure := pure_form(op)) is not None:
            return self._in_place(op, pure, named, written[0], like)
        if op not in self._open:
            found = self._expand(op, values, like)
            if found is not NotImplemented:
                return found
        return self._refuse(f"{op} with {option}" if option else str(op), like)

    def _apply(self, rule: Rule, op: Any, values: list[Any], like: Any, written: Any) -> Step:
        schema, tensors = schema_of(op), leaves(like, torch.Tensor)
        aliases = bool(schema.returns and schema.returns[0].alias_info)
        may_view = by_layout = False
        if rule.undo is not None:
            copies = any(
                a.name == "copy" and v for a, v in zip(schema.arguments, values, strict=True)
            )
            aliases = op.name() in _SURELY_VIEWS or (not copies and is_view(like, values[0].like))
            may_view = not (aliases or copies) and like.dtype == values[0].like.dtype
            if (aliases or may_view) and op.name() not in _SURELY_VIEWS:
                orders = op.name() in _ORDERING or leaves(values, torch.memory_format)
                by_layout = bool(orders) or not always_views(like, values[0].like)
            aliases = aliases and op is not aten._unsafe_view.default
        return self.add(
            rule.bind(schema, tensors[0].dtype if tensors else None),
            values,
            like,
            base=values[0] if aliases else None,
            undo=rule.undo if aliases else None,
            may_view=may_view,
            by_layout=by_layout,
            writes=leaves(written, Step),
        )

    def _in_place(self, op: Any, pure: Any, named: dict[str, Any], target: Step, like: Any) -> Any:
        """`add_` and `add.out` are `add` and a write. `unsqueeze_` is only a view."""
        result = self._op(pure, [named[a.name] for a in schema_of(pure).arguments], like)
        if torch.Tag.inplace_view not in op.tags:
            return self.write(target, result)
        if target.fn is None and pure is not aten.detach.default:
            return self._refuse(f"{op} of an input or a buffer", like)
        return result

    def _expand(self, op: Any, values: list[Any], like: Any) -> Any:
        try:
            module, inputs, symbols, guards = expand(op, values)
        except Exception:  # PyTorch has no decomposition that traces. It fails in many ways.
            return NotImplemented
        outer, missing = self.sizes, self.missing
        given = {symbol: outer.value(size) for symbol, size in symbols.items()}
        self.sizes, self.missing = Sizes(self.add, given), {}
        self._open.append(op)
        for guard in guards:
            self.sizes.require(guard)
        likes = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        outputs = self.inline(module, self._seen_as(inputs, likes))
        failed, self.sizes, self.missing = self.missing, outer, missing
        self._open.pop()
        return NotImplemented if failed else self._seen_as(outputs, like)

    def _seen_as(self, value: Any, like: Any) -> Any:
        """A value that enters or leaves an expansion, with the symbols and strides of that side."""
        if isinstance(value, list):
            return [self._seen_as(*pair) for pair in zip(value, like, strict=True)]
        if not isinstance(value, Step):
            return value
        return self.add(lambda same: same, [value], like, base=value)

    def _as_strided(self, like: Any, x: Step, shape: Any, strides: Any, offset: Any) -> Step:
        """It counts in the memory of the whole tensor of which `x` may be a view."""
        chain = [x]
        while chain[-1].base is not None:
            chain.append(chain[-1].base)
        whole = [s for s in chain if s in self.sizes.steps and torch.is_tensor(s.like)][-1]
        order = memory_order(whole.like)
        if order is None or whole.like.dtype != like.dtype:
            return self._refuse("aten.as_strided of a tensor with gaps, or of another dtype", like)
        ordered = self.add(xp.transpose, (whole, order), base=whole)
        flat = self.add(xp.reshape, (ordered, -1), base=ordered, undo=RULES["aten::view"].undo)
        first = self.sizes.value(whole.like.storage_offset())
        offset = self.sizes.value(x.like.storage_offset()) if offset is None else offset
        return self.add(_strided, (flat, shape, strides, offset, first), like, base=flat)


def _writes_whole(kwargs: dict[str, Any]) -> bool:
    return not any(re.fullmatch(r"_\w+_(storage_offset|slice_dim)", name) for name in kwargs)


def _on_copies(op: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """PyTorch's functional form of one of opreg's ops: its results, then each new value."""
    bases = [hooks.copy(base) for base in kwargs["_all_bases"]]

    def written(prefix: str) -> Any:
        if (length := kwargs.get(f"{prefix}_length")) is not None:
            return [written(f"{prefix}_{i}") for i in range(length)]
        index = kwargs.get(f"{prefix}_base_index")
        return None if index is None else bases[index]

    values = [
        written(f"_{a.name}") if a.is_write else kwargs.get(a.name, a.default_value)
        for a in schema_of(op).arguments
    ]
    result = replays[op](*values)
    return (*(result if isinstance(result, tuple) else [result]), *bases)


def _strided(flat: Any, shape: Any, strides: Any, offset: Any, first: Any) -> Any:
    return restride(flat, shape, [[stride] for stride in strides], [offset - first])


def _write(target: Any, value: Any) -> Any:
    assign(target, value)
    return target


def _resolved(value: Any, known: dict[Any, Any]) -> Any:
    """Arguments with Steps for nodes, in plain containers in place of FX's frozen ones."""
    if isinstance(value, dict):
        return {key: _resolved(item, known) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_resolved(item, known) for item in value]
    return known[value] if isinstance(value, torch.fx.Node) else value


def _bound(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    rest = schema_of(op).arguments[len(args) :]
    return [*args, *[kwargs.get(a.name, a.default_value) for a in rest]]


def _line_of(node: Any) -> str:
    """The innermost line of the model that is not PyTorch's own."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(own[-1]) if own else ""
