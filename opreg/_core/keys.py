"""The keys that choose an impl: a device, or a role."""

from __future__ import annotations

import re
from typing import Final

from opreg._errors import RegistrationError

ROLE_KEYS: Final = frozenset({"Abstract", "Autograd", "Composite", "JVP", "Vmap"})
DEFAULT: Final = "Default"  # A kernel in torch, for each device that has none of its own.
_SPELLINGS: Final = {key.lower(): key for key in ("CPU", "CUDA", DEFAULT, *sorted(ROLE_KEYS))}
_SPELLINGS.update(meta="Abstract", fake="Abstract")

# PyTorch's dispatch keys that are no device, and other names of a role, each with what to write.
_BACKEND = r"(cpu|cuda|hip|xla|mps|ipu|xpu|hpu|ve|lazy|mtia|maia|meta|privateuse\d)?"
_NOT_DEVICES: Final = {
    r"(functorch)?(batched\w*|vmapmode)|batch(ing)?": "Did you mean 'Vmap'?",
    r"compositeexplicitautograd\w*": "Did you mean 'Default'?",
    r"vjp|backward|grad(ient)?|functorchgradwrapper": "Did you mean 'Autograd'?",
    r"forward(ad)?|tangents?": "Did you mean 'JVP'?",
    r"autocast\w*": 'Define the op with autocast="low", "float32" or "widest".',
    r"functionalize|adinplaceorview": "Mark writes and views in the schema, as in Tensor(a!).",
    r"catchall|dense|backendselect": "Use 'Default' or 'Composite', or the name of a device.",
    r"python(tlssnapshot|dispatcher)?|predispatch|tracer|functorch\w+": "Subclass opreg.Mode.",
    rf"(sparse(csr)?|quantized|nestedtensor|mkldnn){_BACKEND}|named|conjugate|negative|zerotensor"
    r"|undefined|deferredinit|customrngkeyid|testing_only\w+|(start|end)of\w+": (
        "opreg's arrays are all plain and dense, so use the name of a device, such as 'CPU'."
    ),
}


def canonical_key(text: str) -> str:
    """One of "CPU", "CUDA", "Default" and `ROLE_KEYS`, or a lower-case device name."""
    if not isinstance(text, str):
        raise RegistrationError(
            f'a key is a str such as "CPU" or "Autograd", not {type(text).__name__}'
        )
    name = text.lower()
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if not name.isidentifier():
        raise RegistrationError(
            f"{text!r} is not a key. Use CPU, CUDA, Default, Abstract, Autograd, Composite, JVP, "
            "Vmap or the name of a device, with no index."
        )
    for pattern, cure in _NOT_DEVICES.items():
        if re.fullmatch(pattern, name):
            raise RegistrationError(f"{text!r} is not a key. {cure}")
    for spelling, key in _SPELLINGS.items():
        if _is_slip(name, spelling):
            meant = key if spelling == key.lower() else spelling.title()
            raise RegistrationError(f"{text!r} is not a key. Did you mean {meant!r}?")
    return name


def _is_slip(name: str, key: str) -> bool:
    """Whether `name` is more likely a mistyped `key` than a vendor's device."""
    if len(key) > 4:
        # The prefix catches PyTorch's AutogradCPU and CompositeImplicitAutograd.
        return name.startswith(key) or _distance(name, key) <= 2
    if key == "cuda" and name.isalpha() and len(name) <= 4:
        return _distance(name, key) == 1
    # One new letter makes a real name out of a short key: npu, xpu, metal.
    return set(name) == set(key) and _distance(name, key) == 1


def _distance(a: str, b: str) -> int:
    """The edit distance, with a swap of neighbours as one edit. Exact up to 2."""
    if abs(len(a) - len(b)) > 2:
        return 3
    rows = [list(range(len(b) + 1))]
    for i in range(1, len(a) + 1):
        row = [i]
        for j in range(1, len(b) + 1):
            cost = min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (a[i - 1] != b[j - 1]))
            if i > 1 and j > 1 and a[i - 1] == b[j - 2] and a[i - 2] == b[j - 1]:
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]
