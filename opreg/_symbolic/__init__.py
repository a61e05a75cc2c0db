"""Symbolic sizes and numbers, with bounds and three-valued comparisons.

From the bottom: `nodes` holds expressions; `integers` and `operators` put them in normal form;
`intervals`, `prover` and `facts` reason about them; `values` wraps them as Python numbers; `env`
records what a capture assumes.
"""

from .env import Dim, Guard, ShapeEnv, broadcast_size, data_symbol, expect, symbol_of
from .evaluation import evaluate, evaluator, fold, is_solvable, solve
from .nodes import Symbol
from .queries import (
    as_symbol,
    bounds,
    example,
    known,
    same,
    same_shape,
    settled,
    simplify,
    structure_key,
    sym_and,
    sym_max,
    sym_min,
    sym_not,
    sym_of,
    sym_or,
    sym_prod,
    sym_where,
    symbols_of,
)
from .serialization import from_json, to_json
from .values import Size, Sym, SymBool, SymFloat, SymInt, set_ufunc_handler

__all__ = [
    "Dim",
    "Guard",
    "ShapeEnv",
    "Size",
    "Sym",
    "SymBool",
    "SymFloat",
    "SymInt",
    "Symbol",
    "as_symbol",
    "bounds",
    "broadcast_size",
    "data_symbol",
    "evaluate",
    "evaluator",
    "example",
    "expect",
    "fold",
    "from_json",
    "is_solvable",
    "known",
    "same",
    "same_shape",
    "set_ufunc_handler",
    "settled",
    "simplify",
    "solve",
    "structure_key",
    "sym_and",
    "sym_max",
    "sym_min",
    "sym_not",
    "sym_of",
    "sym_or",
    "sym_prod",
    "sym_where",
    "symbol_of",
    "symbols_of",
    "to_json",
]
