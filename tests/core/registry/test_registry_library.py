"""A Library takes back exactly what it registered, in whatever order things happen."""

import difflib
import functools
import itertools

import pytest

import opreg


def outcome(name):
    try:
        return opreg.ops[name]()
    except opreg.UnknownOpError:
        return "no op"
    except opreg.MissingKernelError:
        return "no kernel"


STEPS = {
    "define": lambda lib: lib.define("f() -> str"),
    "plain": lambda lib: lib.impl("f", "CPU")(lambda: "plain"),
    "override": lambda lib: lib.impl("f", "CPU", override=True)(lambda: "override"),
    "when": lambda lib: lib.impl("f", "CPU", when=lambda: True)(lambda: "when"),
}


def expected(open_steps):
    if "define" not in open_steps:
        return "no op"
    return next((s for s in ("when", "override", "plain") if s in open_steps), "no kernel")


@pytest.mark.slow
@pytest.mark.parametrize("opening", list(itertools.permutations(STEPS)), ids="-".join)
def test_every_order_of_registering_and_closing(ns, opening, monkeypatch):
    # Nearly all of the time would go into one "did you mean", asked again and again.
    matches = functools.cache(difflib.get_close_matches)
    monkeypatch.setattr(
        difflib, "get_close_matches", lambda name, known, n: matches(name, tuple(known), n)
    )
    for closing in itertools.permutations(STEPS):
        libraries = {step: opreg.Library(ns) for step in STEPS}
        done = set()
        for step in opening:
            if step == "plain" and "override" in done:
                with pytest.raises(opreg.DuplicateRegistrationError):
                    STEPS[step](libraries[step])
            else:
                STEPS[step](libraries[step])
                done.add(step)
            assert outcome(f"{ns}::f") == expected(done)
        for step in closing:
            libraries[step].close()
            done.discard(step)
            # An impl by name outlives its op, and serves the next one of that name.
            with opreg.Library(ns) as probe:
                if "define" not in done:
                    assert outcome(f"{ns}::f") == "no op"
                    STEPS["define"](probe)
                assert outcome(f"{ns}::f") == expected(done | {"define"})


@pytest.mark.parametrize("closing", list(itertools.permutations(range(3))))
def test_stacked_definitions_come_back(ns, closing):
    base = opreg.custom_op(f"{ns}::f() -> int")(lambda: -1)
    libraries = [opreg.Library(ns) for _ in range(3)]
    for i, (lib, signature) in enumerate(zip(libraries, ["()", "(int n=0)", "()"], strict=True)):
        op = lib.define(f"f{signature} -> int", override=True)
        lib.impl(op, "CPU")(lambda *args, i=i: i)
    live = {-1, 0, 1, 2}
    for i in closing:
        assert outcome(f"{ns}::f") == max(live)
        libraries[i].close()
        live.remove(i)
    assert opreg.ops[f"{ns}::f"] is base
    assert base() == -1


def test_an_exception_in_the_with_still_restores(ns):
    op = opreg.custom_op(f"{ns}::f() -> int")(lambda: 1)
    before = op._impl("CPU")
    with pytest.raises(KeyError), opreg.Library("other") as lib:
        lib.impl(op.name, "CPU", override=True)(lambda: 2)
        assert op() == 2
        raise KeyError
    assert op() == 1
    assert op._impl("CPU") is before


def test_a_later_override_survives_the_close(ns):
    op = opreg.custom_op(f"{ns}::f() -> int")(lambda: 1)
    with opreg.Library(ns) as lib:
        lib.impl("f", "CPU", override=True)(lambda: 2)
        op.impl("CPU", override=True)(lambda: 3)
    assert op() == 3


def test_a_closed_library_takes_nothing(ns):
    lib = opreg.Library(ns)
    register = lib.impl("f", "CPU")
    lib.close()
    lib.close()
    for late in (lambda: lib.define("f() -> ()"), lambda: register(lambda: None)):
        with pytest.raises(opreg.RegistrationError, match="this Library is closed"):
            late()


def test_a_dropped_library_stays_in_force(ns):
    opreg.Library(ns).define("f() -> int")
    opreg.Library(ns).impl("f", "CPU")(lambda: 1)
    assert outcome(f"{ns}::f") == 1
