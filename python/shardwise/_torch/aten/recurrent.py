"""Recurrent layers, unrolled over the sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..context import Context
from ..tensor import Tensor, concat
from .activations import dropout
from .products import linear
from .registry import rule

# The next states, from a step's input times its weight, the states, and the other parameters.
Cell = Callable[[Context, Tensor, list[Tensor], "Direction"], list[Tensor]]


class Direction:
    """The parameters of one direction of one layer."""

    def __init__(self, parameters: Sequence[Tensor], has_biases: bool) -> None:
        self.input, self.hidden, *rest = parameters
        self.input_bias: Any = rest[0] if has_biases else None
        self.hidden_bias = rest[1] if has_biases else None
        self.projection = rest[-1] if len(rest) % 2 else None


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[1] // count
    return [x.slice(1, gate * width, (gate + 1) * width) for gate in range(count)]


def _lstm(cx: Context, x: Tensor, states: list[Tensor], own: Direction) -> list[Tensor]:
    admit, keep, candidate, emit = _gates(linear(cx, states[0], own.hidden) + x, 4)
    cell = keep.apply("sigmoid") * states[1] + admit.apply("sigmoid") * candidate.apply("tanh")
    hidden = emit.apply("sigmoid") * cell.apply("tanh")
    return [linear(cx, hidden, own.projection) if own.projection else hidden, cell]


def _gru(cx: Context, x: Tensor, states: list[Tensor], own: Direction) -> list[Tensor]:
    new, old = _gates(x, 3), _gates(linear(cx, states[0], own.hidden, own.hidden_bias), 3)
    reset, update = ((new[gate] + old[gate]).apply("sigmoid") for gate in (0, 1))
    candidate = (new[2] + reset * old[2]).apply("tanh")
    return [candidate + update * (states[0] - candidate)]


def _plain(
    activation: str, cx: Context, x: Tensor, states: list[Tensor], own: Direction
) -> list[Tensor]:
    return [(linear(cx, states[0], own.hidden) + x).apply(activation)]


def _layers(
    cell: Cell,
    cx: Context,
    x: Tensor,
    first: Any,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    first = [first] if isinstance(first, Tensor) else first
    # With time outermost, each step's rows lie together.
    x = (x.transpose(0, 1) if batch_first else x).laid_out((0, 1, 2))
    directions, times = 1 + bidirectional, range(x.shape[0])
    each, last = len(parameters) // (layers * directions), []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = Direction(parameters[index * each : (index + 1) * each], has_biases)
            # Only a GRU gates its second bias.
            has_one_bias = own.input_bias and cell is not _gru
            bias = own.input_bias + own.hidden_bias if has_one_bias else own.input_bias
            inputs, states = linear(cx, x, own.input, bias), [it.select(0, index) for it in first]
            hidden = {}
            for time in reversed(times) if index % directions else times:
                states = cell(cx, inputs.select(0, time), states, own)
                hidden[time] = states[0].unsqueeze(0)
            outputs.append(concat([hidden[time] for time in times], 0))
            last.append([it.unsqueeze(0) for it in states])
        x = dropout(cx, concat(outputs, 2), p, train and layer + 1 < layers)
    ends = (concat(states, 0) for states in zip(*last, strict=True))
    return (x.transpose(0, 1) if batch_first else x, *ends)


def _register(name: str, cell: Cell) -> None:
    rule(name)(lambda *args: _layers(cell, *args))


_register("lstm.input", _lstm)
_register("gru.input", _gru)
_register("rnn_tanh.input", partial(_plain, "tanh"))
_register("rnn_relu.input", partial(_plain, "relu"))
