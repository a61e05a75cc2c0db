"""Recurrent layers. A graph has no loops, so they are unrolled, and their length is guarded."""

from __future__ import annotations

from functools import partial
from typing import Any

import opreg.numpy as xp
from opreg import _nn as nn
from opreg.torch._importer.rules.table import Cast, Function, rule

State = list[Any]  # The hidden state, and for an LSTM the cell's after it.


def _plain(activation: Function, from_input: Any, from_hidden: Any, state: State) -> State:
    return [activation(from_input + from_hidden)]


def _gru(from_input: Any, from_hidden: Any, state: State) -> State:
    x, h = xp.split(from_input, 3, -1), xp.split(from_hidden, 3, -1)
    reset, update = nn.SIGMOID(x[0] + h[0]), nn.SIGMOID(x[1] + h[1])
    new = xp.tanh(x[2] + reset * h[2])
    return [new + update * (state[0] - new)]


def _lstm(from_input: Any, from_hidden: Any, state: State) -> State:
    enter, keep, new, leave = xp.split(from_input + from_hidden, 4, -1)
    cell = nn.SIGMOID(keep) * state[1] + nn.SIGMOID(enter) * xp.tanh(new)
    return [nn.SIGMOID(leave) * xp.tanh(cell), cell]


def _sweep(cell: Function, x: Any, state: State, weights: list[Any], biased: bool) -> Any:
    """One layer in one direction: its hidden state at each step, and its last state."""
    of_input, of_hidden, *rest = weights
    biases = (rest.pop(0), rest.pop(0)) if biased else (None, None)
    from_inputs, hidden = nn.LINEAR(x, of_input, biases[0]), []
    for step in range(x.shape[0]):
        state = cell(from_inputs[step], nn.LINEAR(state[0], of_hidden, biases[1]), state)
        if rest:  # An LSTM's projection.
            state[0] = nn.LINEAR(state[0], rest[0], None)
        hidden.append(state[0])
    return xp.stack(hidden), state


def _recurrent(cell: Function, x: Any, start: Any, weights: list[Any], *options: Any) -> Any:
    biased, layers, _, _, both_ways, batch_first = options
    starts = start if isinstance(start, list) else [start]
    count = len(weights) // (layers * (1 + both_ways))
    x = xp.swapaxes(x, 0, 1) if batch_first else x
    ends: list[State] = []
    for _ in range(layers):
        outputs = []
        for way in (1, -1)[: 1 + both_ways]:
            at = len(ends)
            own = weights[at * count : (at + 1) * count]
            hidden, end = _sweep(cell, x[::way], [each[at] for each in starts], own, biased)
            outputs.append(hidden[::way])
            ends.append(end)
        x = xp.concat(outputs, axis=-1)
    return xp.swapaxes(x, 0, 1) if batch_first else x, *map(xp.stack, zip(*ends, strict=True))


def _drops(given: dict[str, Any]) -> str | None:
    drops = given["dropout"] and given["train"] and given["num_layers"] > 1
    return "dropout: export the model in eval mode" if drops else None


_CELLS: dict[str, Function] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_plain, xp.tanh),
    "rnn_relu": partial(_plain, nn.RELU),
}
for _name, _cell in _CELLS.items():
    rule(f"{_name}.input", Cast.RESULT, unless=_drops)(partial(_recurrent, _cell))
