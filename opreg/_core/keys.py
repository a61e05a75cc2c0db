"""The keys that choose an impl: a device, or one of the three roles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from opreg._errors import RegistrationError

if TYPE_CHECKING:
    from opreg._core.device import Device

ROLE_KEYS: Final = frozenset({"Abstract", "Autograd", "Composite"})
_SPELLINGS: Final = {key.lower(): key for key in ("CPU", "CUDA", *sorted(ROLE_KEYS))} | {
    "meta": "Abstract"
}


def key_of(device: Device) -> str:
    """The key of the kernels that run on this device."""
    return device._key


def canonical_key(text: str) -> str:
    """One of "CPU", "CUDA", "Abstract", "Autograd" and "Composite", or a lower-case device name."""
    if not isinstance(text, str):
        raise RegistrationError(
            f'a key is a str such as "CPU" or "Autograd", not {type(text).__name__}'
        )
    name = text.lower()
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if not name.isidentifier():
        raise RegistrationError(
            f"{text!r} is not a key. Use CPU, CUDA, Abstract, Autograd, Composite or the name of "
            "a device, with no index."
        )
    for spelling, key in _SPELLINGS.items():
        if _is_slip(name, spelling):
            meant = "Meta" if spelling == "meta" else key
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
