"""The impls of one op: a list in order of registration, and the table that follows from it.

An overridden impl stays in the list, so that removing the one above it brings it back. The
functions here return new lists, which is why a registration that fails changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg._C import KernelBase
from opreg._core.sites import Site, location_of
from opreg._errors import DuplicateRegistrationError

if TYPE_CHECKING:
    from opreg._core.op import Op


class Impl:
    """One function registered for one key. Graphs compare these by identity."""

    when: Callable[..., Any] | None = None
    contiguous = False
    arrays: str | None = None  # None: those of its op.
    origin: Impl | None = None  # The impl in torch for which this one takes opreg's own values.
    override = False
    site = Site("")
    scope: object = None  # The Library that will remove it.
    is_body = False  # Of a `custom_op`: in force only while that definition is.
    by_name = False  # It waits for the next op of its name when this one is removed.
    op: Op | None = None

    def __init__(
        self, key: str, fn: Callable[..., Any], saves: tuple[str | int, ...] | None = None
    ) -> None:
        self.key = key
        self.fn = fn
        self.saves = saves

    @property
    def declared(self) -> Impl:
        """The impl as its author registered it."""
        return self.origin or self

    def takes_torch(self, op: Op) -> bool:
        return (self.arrays or op._arrays) == "torch" and not isinstance(self.fn, KernelBase)

    @property
    def location(self) -> str:
        return self.site.location or location_of(self.fn)

    def __repr__(self) -> str:
        return f"<{self.key} impl at {self.location}>"


class Vacancy(NamedTuple):
    """Holds the rank of an impl that a reload dropped, for the impl that takes its place."""

    key: str
    site: Site
    conditional: bool
    override: bool


Registration = Impl | Vacancy


def in_force(records: Sequence[Registration], body: Impl | None) -> list[Impl]:
    return [r for r in records if isinstance(r, Impl) and (not r.is_body or r is body)]


def table_of(records: Sequence[Registration], body: Impl | None) -> dict[str, list[Impl]]:
    """For each key the impls in the order to try them: those with `when`, newest first."""
    winners: dict[tuple[str, int], Impl] = {}
    for impl in in_force(records, body):
        winners.pop((impl.key, id(impl.when)), None)
        winners[impl.key, id(impl.when)] = impl
    table: dict[str, list[Impl]] = {}
    for impl in winners.values():
        row = table.setdefault(impl.key, [])
        row.insert(len(row) if impl.when is None else 0, impl)
    return table


def plain_impl(row: Sequence[Impl] | None) -> Impl | None:
    """Of one key's impls, the one without `when`, else the newest."""
    if not row:
        return None
    return row[-1] if row[-1].when is None else row[0]


def vacate(records: Sequence[Registration], site: Site) -> list[Registration]:
    """Drops what an earlier run of a module registered, once a reload gets to this op.

    A notebook's other cells are still in force, so `place` replaces its impls one by one.
    """
    if site.run is None or site.run.is_cell:
        return list(records)
    return [
        Vacancy(r.key, r.site, r.when is not None, r.override)
        if isinstance(r, Impl) and site.reruns(r.site)
        else r
        for r in records
    ]


def place(
    name: str, records: Sequence[Registration], impl: Impl, body: Impl | None
) -> list[Registration]:
    """The records with `impl` among them. `body` is that of the definition in force."""
    records = vacate(records, impl.site)
    rank = next((i for i, r in enumerate(records) if _takes_place_of(impl, r)), len(records))
    below = records[:rank]
    above = [
        r for r in records[rank + 1 :] if isinstance(r, Vacancy) or not _takes_place_of(impl, r)
    ]
    # Another module's override stays on top when the module beneath it is reloaded.
    if not all(rival.override for rival in _rivals(impl, above, body)):
        below, above = below + above, []
    if not impl.override and (rivals := _rivals(impl, below, body)):
        raise duplicate_error(name, rivals[-1], impl)
    return [*(r for r in below if not _buries(impl, r)), impl, *above]


def duplicate_error(name: str, first: Impl, second: Impl) -> DuplicateRegistrationError:
    condition = " with this `when`" if second.when else ""
    return DuplicateRegistrationError(
        f"{name} already has an impl for {second.key}{condition}.\n"
        f"  first:  {first.location}\n  second: {second.location}\n"
        "Remove one, or pass override=True to replace the first."
    )


def _rivals(impl: Impl, records: Sequence[Registration], body: Impl | None) -> list[Impl]:
    return [r for r in in_force(records, body) if r.key == impl.key and r.when is impl.when]


def _buries(impl: Impl, record: Registration) -> bool:
    """Whether nothing can bring the record back once `impl` is above it."""
    return (
        isinstance(record, Impl)
        and (record.key, record.when, record.is_body) == (impl.key, impl.when, False)
        and impl.scope is None
        and record.scope is None
        and record.site.run is impl.site.run
    )


def _takes_place_of(impl: Impl, record: Registration) -> bool:
    if record.key != impl.key or not impl.site.reruns(record.site):
        return False
    if isinstance(record, Vacancy):
        return (record.conditional, record.override) == (impl.when is not None, impl.override)
    if record.is_body and not impl.is_body:
        return False  # Another cell: running that one again would have defined the op again.
    if not may_replace_in_cell(impl.scope, impl.override, record.scope):
        return False
    if impl.when is None or record.when is None:
        return impl.when is record.when
    return _is_same_cell(impl, record)


def may_replace_in_cell(scope: object, override: bool, old_scope: object) -> bool:
    """A Library restores what it overrides, so it replaces only another's, without `override`."""
    return scope is None or (old_scope is not None and not override)


def _is_same_cell(new: Impl, old: Impl) -> bool:
    """Kernels with `when` stack, and a cell has no name: go by the kernel's, or the predicate."""
    name = getattr(new.fn, "__name__", "_")
    if name not in ("_", "<lambda>") and name == getattr(old.fn, "__name__", "_"):
        return True
    return _source(new.when) == _source(old.when)


def _source(fn: Any) -> object:
    code = getattr(fn, "__code__", None)
    if code is None or fn.__closure__ or fn.__defaults__:
        return id(fn)
    return code.co_code, code.co_consts, code.co_names
