import importlib
import itertools
import sys
import textwrap

import pytest

_numbers = itertools.count()


@pytest.fixture
def ns():
    """A namespace that no other test uses."""
    return f"registry{next(_numbers)}"


@pytest.fixture
def load(tmp_path, monkeypatch, ns):
    """Writes a module, in which NS is the namespace, and imports or reloads it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(name, source):
        name = f"{ns}_{name}"
        text = "import opreg\n" + textwrap.dedent(source).strip().replace("NS", ns)
        (tmp_path / f"{name}.py").write_text(text + "\n")
        importlib.invalidate_caches()
        if name in sys.modules:
            return importlib.reload(sys.modules[name])
        return importlib.import_module(name)

    yield load
    for name in [name for name in sys.modules if name.startswith(f"{ns}_")]:
        del sys.modules[name]
