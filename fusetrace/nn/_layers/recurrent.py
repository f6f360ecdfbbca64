"""Recurrent layers. Each layer and direction is one `scan`, so a trace does not grow with the sequence."""

import abc
import warnings
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fusetrace._transforms.control import scan
from fusetrace.nn import _checks as checks
from fusetrace.nn import init
from fusetrace.nn._declarations import param
from fusetrace.nn._layers.activations import relu, sigmoid
from fusetrace.nn._layers.basic import affine, dropout
from fusetrace.nn._module import Module
from fusetrace.nn._precision import matmul

State = tuple[Any, ...]  # the output first


class _Weights(NamedTuple):
    """Those of one layer in one direction. A field's name and a suffix are the attribute's."""

    weight_ih: Any
    weight_hh: Any
    bias_ih: Any
    bias_hh: Any
    weight_hr: Any


def _suffix(layer: int, direction: int) -> str:
    return f"_l{layer}{'_reverse' * direction}"


class _Recurrent(Module):
    """The stacking, directions and layouts. A subclass gives the step."""

    _gates: ClassVar[int]
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.input_size = checks.count(self, "input_size", input_size)
        self.hidden_size = checks.count(self, "hidden_size", hidden_size)
        self.num_layers = checks.count(self, "num_layers", num_layers)
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bool(bidirectional)
        self.dropout = checks.fraction(self, "dropout", dropout)
        if dropout and num_layers == 1:
            message = f"{checks.name_of(self)} has dropout only between layers, so it has none with num_layers=1"
            warnings.warn(message, stacklevel=3 if type(self).__init__ is _Recurrent.__init__ else 4)
        start = init.uniform(-(hidden_size**-0.5), hidden_size**-0.5)
        for layer, direction in np.ndindex(num_layers, self._directions):
            for name, shape in self._shapes(layer)._asdict().items():
                if shape:
                    setattr(self, name + _suffix(layer, direction), param(shape, start, dtype))

    def __call__(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at every step, and the final state, which has the layout of `hx`."""
        axes = ("batch", "length") if self.batch_first else ("length", "batch")
        x = checks.shaped(self, "input", input, (*axes, self.input_size), ("length", self.input_size))
        x = np.swapaxes(x, 0, -2) if self.batch_first else x
        starts = self._starts(hx, x.shape[1:-1])
        finals = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training and layer > 0)
            runs = [self._run(x, starts, layer, direction) for direction in range(self._directions)]
            finals += [final for final, _ in runs]
            x = np.concatenate([outputs for _, outputs in runs], -1)
        state = tuple(np.stack(parts) for parts in zip(*finals))
        return np.swapaxes(x, 0, -2) if self.batch_first else x, state if len(state) > 1 else state[0]

    @property
    def _directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def _state_sizes(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def _shapes(self, layer: int) -> _Weights:
        gates, outputs = self._gates * self.hidden_size, self._state_sizes[0]
        inputs, bias = outputs * self._directions if layer else self.input_size, (gates,) if self.bias else None
        projection = (outputs, self.hidden_size) if self.proj_size else None
        return _Weights((gates, inputs), (gates, outputs), bias, bias, projection)

    def _starts(self, hx: Any, batch: tuple[int, ...]) -> State:
        """The initial state of all layers and directions."""
        shapes = [(self.num_layers * self._directions, *batch, size) for size in self._state_sizes]
        if hx is None:
            return tuple(np.zeros(shape, np.float32) for shape in shapes)
        if len(shapes) > 1 and not (isinstance(hx, tuple | list) and len(hx) == len(shapes)):
            raise checks.refuse(self, "takes a pair (h_0, c_0) as hx")
        parts = hx if len(shapes) > 1 else [hx]
        return tuple(checks.shaped(self, "hx", part, shape) for part, shape in zip(parts, shapes))

    def _run(self, x: Any, starts: State, layer: int, direction: int) -> tuple[State, Any]:
        """The final state and the outputs of one layer in one direction."""
        w = _Weights(*[getattr(self, name + _suffix(layer, direction), None) for name in _Weights._fields])
        inputs = affine(x, w.weight_ih, w.bias_ih)  # one large product, outside the loop

        def step(state: State, from_input: Any) -> tuple[State, Any]:
            state = self._step(from_input, affine(state[0], w.weight_hh, w.bias_hh), state, w)
            return state, state[0]

        start = tuple(part[layer * self._directions + direction].astype(inputs.dtype) for part in starts)
        return scan(step, start, inputs, reverse=bool(direction))

    @abc.abstractmethod
    def _step(self, from_input: Any, from_state: Any, state: State, weights: _Weights) -> State:
        """The next state, given what the input and the last output add to each gate."""


class RNN(_Recurrent):
    """Elman's network: `h = tanh(W_ih x + b_ih + W_hh h + b_hh)`, or with "relu". A call gives `(output, h_n)`."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.nonlinearity = checks.choice(self, "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)

    def _step(self, from_input: Any, from_state: Any, state: State, weights: _Weights) -> State:
        total = from_input + from_state
        return (relu(total) if self.nonlinearity == "relu" else np.tanh(total),)


class GRU(_Recurrent):
    """Gated recurrent units, with the gates in the order reset, update, new. A call gives `(output, h_n)`.

    >>> output, last = GRU(3, 4, num_layers=2)(np.ones((7, 5, 3), np.float32))
    >>> output.shape, last.shape
    ((7, 5, 4), (2, 5, 4))
    """

    _gates = 3

    def _step(self, from_input: Any, from_state: Any, state: State, weights: _Weights) -> State:
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (np.split(x, 3, -1) for x in (from_input, from_state))
        new = np.tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
        return (new + sigmoid(x_update + h_update) * (state[0] - new),)


class LSTM(_Recurrent):
    """Long short-term memory, with the gates in the order input, forget, cell, output.

    A call gives `(output, (h_n, c_n))`. With `proj_size`, each output goes through a matrix to that size.
    """

    _gates = 4

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self.proj_size = checks.count(self, "proj_size", proj_size, least=0)
        if proj_size and proj_size >= hidden_size:
            raise checks.refuse(self, f"needs a proj_size below its hidden_size of {hidden_size}, not {proj_size}")
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)

    @property
    def _state_sizes(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _step(self, from_input: Any, from_state: Any, state: State, weights: _Weights) -> State:
        admit, forget, new, emit = np.split(from_input + from_state, 4, -1)
        cell = sigmoid(forget) * state[1] + sigmoid(admit) * np.tanh(new)
        output = sigmoid(emit) * np.tanh(cell)
        return output if weights.weight_hr is None else matmul(output, weights.weight_hr.T), cell
