"""Einstein summation."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from opreg._core import Tensor, abstract_tensor, as_scalar, call
from opreg._core.accumulation import in_float32, is_narrow
from opreg._core.memory.views import is_writeable
from opreg._errors import ShapeError
from opreg._ops.strided import restride
from opreg._symbolic import Size, broadcast_size, expect, same_shape, sym_prod
from opreg.numpy import _reductions
from opreg.numpy._conversion import operand_of
from opreg.numpy._dtypes import cast, check_cast, result_type
from opreg.numpy._manipulation import broadcast_to, copy, reshape, transpose
from opreg.numpy._outputs import write_out
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._reducing import DType, define_accumulating, optional_dtype, probe

__all__ = ["einsum"]

# An operand, with one letter for each of its axes.
Term: TypeAlias = tuple[Tensor, str]

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"


def _parse(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with letters in place of an ellipsis."""
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")

    def error(problem: str) -> Exception:
        shapes = ", ".join(str(x.shape) for x in operands)
        return ShapeError(f"einsum {subscripts!r} on shapes {shapes}: {problem}.")

    if not all(re.fullmatch(_TERM, term) for term in (*terms, output)):
        raise error("a term must be letters, with at most one '...'")
    if len(terms) != len(operands):
        raise error(f"there are {len(terms)} terms for {len(operands)} operands")
    hidden = [x.ndim - len(t.replace("...", "")) for t, x in zip(terms, operands, strict=True)]
    if any(n < 0 or (n and "..." not in t) for t, n in zip(terms, hidden, strict=True)):
        raise error("each operand needs one letter for each of its axes")
    spare = "".join(letter for letter in _LETTERS if letter not in subscripts)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if given.count(letter) == 1)
    if spare and "..." not in output:
        raise error("the result needs '...' for the axes that the operands' '...' stands for")
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, hidden, strict=True)]
    output = output.replace("...", spare)
    if len(set(output)) != len(output) or not set(output) <= set("".join(terms)):
        raise error("each letter of the result must come from an operand, and only once")
    return terms, output


def _own_sizes(x: Tensor, letters: str) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for letter, size in zip(letters, x.shape, strict=True):
        expect(
            sizes.setdefault(letter, size) == size,
            lambda: ShapeError(f"einsum: the sizes of a letter differ in {letters!r}: {x.shape}."),
        )
    return sizes


def _sizes(operands: Sequence[Tensor], terms: Sequence[str]) -> dict[str, Size]:
    def error() -> Exception:
        shapes = ", ".join(f"{t!r} is {x.shape}" for t, x in zip(terms, operands, strict=True))
        return ShapeError(f"einsum: the sizes of a letter cannot be broadcast together: {shapes}.")

    sizes: dict[str, Size] = {}
    for x, letters in zip(operands, terms, strict=True):
        for letter, size in _own_sizes(x, letters).items():
            sizes[letter] = broadcast_size(sizes.get(letter, size), size, error)
    return sizes


def _view(x: Tensor, letters: str, wanted: str) -> Tensor:
    """x with its axes in the order of `wanted`. A repeated letter takes a diagonal."""
    if len(wanted) == len(letters):
        return transpose(x, tuple(map(letters.index, wanted)))
    sizes = _own_sizes(x, letters)
    moves = [[int(letter == each) for letter in letters] for each in wanted]
    return restride(x, [sizes[each] for each in wanted], moves, None, is_writeable(x))


def _summed(term: Term, needed: str) -> Term:
    x, letters = term
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in needed)
    kept = "".join(letter for letter in letters if letter in needed)
    return (_reductions.sum(x, axes, x.dtype) if axes else x), kept


def _contract(left: Term, right: Term, needed: str, sizes: dict[str, Size]) -> Term:
    """One batched matrix product, which keeps only the `needed` letters."""
    (x, a), (y, b) = _summed(left, needed + right[1]), _summed(right, needed + left[1])
    batch = "".join(letter for letter in a if letter in b and letter in needed)
    inner = "".join(letter for letter in a if letter in b and letter not in needed)
    rows = "".join(letter for letter in a if letter not in b)
    columns = "".join(letter for letter in b if letter not in a)

    def grouped(z: Tensor, letters: str, *groups: str) -> Tensor:
        shape = tuple(sym_prod(sizes[letter] for letter in group) for group in groups)
        return reshape(_view(z, letters, "".join(groups)), shape)

    x, y = grouped(x, a, batch, rows, inner), grouped(y, b, batch, inner, columns)
    letters = batch + rows + columns
    product = cast(x @ y, x.dtype) if inner else x * y
    return reshape(product, tuple(sizes[letter] for letter in letters)), letters


def _result_dtype(operands: Sequence[Tensor]) -> DType:
    return probe(_any_einsum, *(x.dtype for x in operands))


def _any_einsum(*vectors: Any) -> Any:
    return np.einsum(",".join("i" * len(vectors)) + "->", *vectors)


def _abstract(subscripts: str, operands: Sequence[Tensor], optimize: str | None) -> Tensor:
    terms, output = _parse(subscripts, operands)
    sizes = _sizes(operands, terms)
    shape = tuple(sizes[letter] for letter in output)
    return abstract_tensor(shape, _result_dtype(operands), operands[0].device)


def _composite(subscripts: str, operands: Sequence[Tensor], optimize: str | None) -> Tensor:
    given, output = _parse(subscripts, operands)
    sizes, dtype = _sizes(operands, given), _result_dtype(operands)
    terms = []
    for x, letters in zip(operands, given, strict=True):
        distinct = "".join(dict.fromkeys(letters))
        x = cast(x if distinct == letters else _view(x, letters, distinct), dtype)
        shape = tuple(sizes[letter] for letter in distinct)
        terms.append((x if same_shape(x.shape, shape) else broadcast_to(x, shape), distinct))

    def needed(chosen: tuple[int, int]) -> str:
        others = output + "".join(t[1] for i, t in enumerate(terms) if i not in chosen)
        return "".join(set(terms[chosen[0]][1] + terms[chosen[1]][1]) & set(others))

    while len(terms) > 1:
        # Sizes may be symbolic, so the pair goes first whose product has the fewest axes.
        i, j = min(combinations(range(len(terms)), 2), key=lambda chosen: len(needed(chosen)))
        terms[i] = _contract(terms[i], terms[j], needed((i, j)), sizes)
        del terms[j]
    return _view(*_summed(terms[0], output), output)


def _cpu(subscripts: str, operands: Sequence[Any], optimize: str | None) -> Any:
    result = np.einsum(subscripts, *operands, optimize=optimize or False)
    return result.copy() if np.may_share_memory(result, operands[0]) else result


def _accumulating(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(subscripts: str, operands: Sequence[Any], optimize: str | None) -> Any:
        if not any(is_narrow(x.dtype) for x in operands):
            return fn(subscripts, operands, optimize)
        return in_float32(_result_dtype(operands), fn, subscripts, operands, optimize)

    return run


EINSUM = define_accumulating(
    "opreg::einsum(str subscripts, Tensor[] operands, str? optimize) -> Tensor",
    cpu=_accumulating(_cpu),
    abstract=_abstract,
    composite=_accumulating(_composite),
)


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The form `einsum(x, [0, 1], y, [1, 2], [0, 2])` as subscripts and operands."""

    def spelt(labels: Any) -> str:
        if not all(label is ... or 0 <= label < len(_LETTERS) for label in labels):
            raise ShapeError(f"The labels of einsum run from 0 to 51, but got {labels}.")
        return "".join("..." if label is ... else _LETTERS[label] for label in labels)

    subscripts = ",".join(map(spelt, arguments[1::2]))
    if len(arguments) % 2:
        return f"{subscripts}->{spelt(arguments[-1])}", arguments[:-1:2]
    return subscripts, arguments[::2]


@implements(np.einsum)
def einsum(
    *operands: Any,
    out: Any = None,
    optimize: Any = False,
    dtype: Any = None,
    order: str = "K",
    casting: str = "safe",
) -> Tensor:
    if len(operands) < 2:
        raise ShapeError("einsum needs subscripts and at least one operand.")
    if order != "K":
        raise unsupported(f"order={order!r} of numpy.einsum")
    if optimize not in (False, True, None, "greedy", "optimal"):
        raise unsupported(f"optimize={optimize!r} of numpy.einsum")
    named = isinstance(operands[0], str)
    subscripts, given = (operands[0], operands[1:]) if named else _from_sublists(operands)
    tensors = [operand_of(x, given) for x in given]
    terms, output = _parse(subscripts, tensors)
    if len(tensors) == 1 and set(terms[0]) == set(output) and out is None:
        view = _view(tensors[0], terms[0], output)
        return view if output else as_scalar(copy(view))
    if dtype is None and out is not None:
        dtype = result_type(*tensors, out)
    if (dtype := optional_dtype(dtype)) is not None:
        for x in tensors:
            check_cast(x.dtype, dtype, casting)
        tensors = [cast(x, dtype) for x in tensors]
    path = "greedy" if optimize is True else optimize or None
    result = call(EINSUM, f"{','.join(terms)}->{output}", tensors, path)
    written: Tensor = as_scalar(result) if out is None else write_out(result, out, casting)
    return written
