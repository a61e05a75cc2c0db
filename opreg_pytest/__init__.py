"""opreg's pytest plug-in: `pytest --opreg-check` runs each test under `opreg.checked()`.

pytest loads this in every session of an environment, so it stands outside the package `opreg`,
whose import would load NumPy.
"""

from __future__ import annotations

from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("opreg").addoption(
        "--opreg-check",
        action="store_true",
        help="fail a test in which an op breaks its schema or its Abstract impl",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("opreg_check"):
        config.pluginmanager.register(_Checking(), "opreg-check")


class _Checking:
    def pytest_report_header(self) -> str:
        return "opreg: each test and its fixtures run under opreg.checked()"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        import opreg

        with opreg.checked():
            return (yield)
