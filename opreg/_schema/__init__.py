"""The schema language: its records, its parser, and what a schema means to `define`."""

from opreg._schema.axes import Axes, parse_axes
from opreg._schema.defaults import call_default
from opreg._schema.infer import has_torch_hints, infer_schema
from opreg._schema.judge import judge
from opreg._schema.model import Argument, NamedDefault, Schema, Type
from opreg._schema.parser import parse_in_namespace, parse_schema

__all__ = [
    "Argument",
    "Axes",
    "NamedDefault",
    "Schema",
    "Type",
    "call_default",
    "has_torch_hints",
    "infer_schema",
    "judge",
    "parse_axes",
    "parse_in_namespace",
    "parse_schema",
]
