"""Fuzzes the schema parser: `python -m tests.fuzz.schemas [--count N] [--seed S]`.

Every text must give a `SchemaError`, or a `Schema` that prints back to an equal one and that
`define` can use. A text that was made from the grammar and left whole must parse.
"""

import argparse
import random
import sys
import warnings
from collections import Counter

from opreg._errors import SchemaError
from opreg._schema import call_default, judge, parse_schema

# Each base type, with defaults that fit it.
BASES = {
    "Tensor": [],
    "int": ["0", "-1", "0x2F", "Mean", "9223372036854775807"],
    "SymInt": ["3"],
    "float": ["1", "1.", "-.5", "1e-5", "-0.0", "inf", "nan", "1e999"],
    "bool": ["True", "False"],
    "complex": ["1j", "1.5-2j", "2"],
    "str": ['"x"', "'a\"b'", r'"\n\\"', '""', '"a, b) -> "', r'"\001"', '"\u00e9\u2028"'],
    "Scalar": ["1", "1.0", "True"],
    "ScalarType": ["long", "float", "7"],
    "Device": ['"cpu"'],
    "Layout": ["strided"],
    "MemoryFormat": ["contiguous_format", "0"],
    "Generator": [],
    "Any": ["None", "[1, [2.0, 'x']]"],
    "a.b.C": [],
}
MARKS = ["!", "(a)", "(a!)", "(b!)", "(a -> *)", "(b|a)", "(*)", "(a! -> a|b)"]
SPACES = [" ", "  ", "\t", "\n", "\r\n", "\r", "\xa0", "\u2003", "\u3000", "\ufeff", "\u200b"]
SPLINTERS = [
    *"()[]{}<>,.*?!=|-+:;&#'\"\\_0j\0\u00b2\u0661\u00e9\u201c\u2192\ud800\U0001f600",
    *("->", "::", "...", "None", "Dict(", "0x", "1e", "1e+", "9" * 30, "9" * 5000, "[]" * 33),
    *("(" * 40, "[" * 40, "double", " x", *BASES, *MARKS, *SPACES),
]


def make_type(rng, depth=0):
    """The text of a type, and that of a default for it or None."""
    form = rng.random() if depth < 3 else 0
    if form < 0.6:
        text = rng.choice(["Tensor", rng.choice(list(BASES))])
        default = rng.choice([*BASES[text], None])
    elif form < 0.85:
        inner, item = make_type(rng, depth + 1)
        text = f"{inner}[{rng.choice(['', '', '2'])}]"
        default = f"[{item},{item}]" if item else "[]"
    elif form < 0.95:
        types, items = zip(*(make_type(rng, depth + 1) for _ in range(2)), strict=True)
        text, default = f"({', '.join(types)})", f"({', '.join(items)})" if all(items) else None
    else:
        text, default = f"Dict(str, {make_type(rng, depth + 1)[0]})", None
    if rng.random() < 0.25:
        text += rng.choice(MARKS)
    if rng.random() < 0.2:
        text, default = f"{text}?", rng.choice([default, "None"])
    return text, default


def make_schema(rng):
    arguments = []
    for index in range(rng.randrange(5)):
        text, default = make_type(rng)
        arguments.append(f"{text}{rng.choice(SPACES)}x{index}" + (f"={default}" if default else ""))
    if rng.random() < 0.3:
        arguments.insert(rng.randint(0, len(arguments)), "*")
    returns = [make_type(rng)[0] + rng.choice(["", f" r{i}"]) for i in range(rng.randrange(3))]
    for items in (arguments, returns):
        if rng.random() < 0.05:
            items.append("...")
    comma = "," + rng.choice(["", *SPACES])
    return f"ns::op{rng.choice(['', '.out'])}({comma.join(arguments)}) -> ({comma.join(returns)})"


def damage(rng, text):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randint(0, len(text))
        stop = start + rng.choice([0, 0, 1, 1, 3, len(text)])
        echo = text[rng.randint(0, len(text)) :][:6]
        text = text[:start] + rng.choice(["", echo, rng.choice(SPLINTERS)]) + text[stop:]
    return text


def check_parsed(schema):
    assert parse_schema(str(schema)) == schema
    for argument in schema.arguments:
        call_default(argument)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        judged = judge(schema)
        warnings.simplefilter("error")
        assert judge(parse_schema(str(judged))) == judged


def run(count, seed):
    """Tries `count` texts, and counts those that parsed and those that were refused."""
    rng = random.Random(seed)
    tally = Counter()
    for _ in range(count):
        whole = make_schema(rng)
        text = whole if rng.random() < 0.2 else damage(rng, whole)
        try:
            try:
                schema = parse_schema(text)
            except SchemaError as error:
                assert text != whole, error
                assert "^" in str(error) and len(str(error)) < 1000
                tally["refused"] += 1
            else:
                check_parsed(schema)
                tally["parsed"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, schema {text!a}")
            raise
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    options = parser.parse_args()
    tally = run(options.count, options.seed)
    print(f"seed {options.seed}: {tally['parsed']} parsed, {tally['refused']} refused")


if __name__ == "__main__":
    sys.exit(main())
