"""The interpreters above the bottom one: see "The interpreter stack" in `_core/interpreter.py`."""
