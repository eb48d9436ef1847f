"""The LSTM, the GRU and the plain RNN."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from numbakit.backends import cpu
from numbakit.backends.choice import backend_of
from numbakit.core.host import Array
from numbakit.core.scalars import as_real
from numbakit.rnn import saving
from numbakit.rnn.inputs import as_generator, seeds_after
from numbakit.rnn.layer import Layer, option
from numbakit.rnn.options import CellOptions, GRUOptions, LSTMOptions
from numbakit.rnn.weights import (
    check_keys,
    from_gru_block,
    from_lstm_block,
    implied_options,
    select_layer,
)


class BuiltIn(Layer):
    _options_type: ClassVar[type[CellOptions]]

    hidden_size, num_layers, bias = map(option, ("hidden_size", "num_layers", "bias"))
    dropout, bidirectional, activation = map(option, ("dropout", "bidirectional", "activation"))

    def _initialise(self, arguments: Mapping[str, Any]) -> None:
        """From the constructor's arguments, by name."""
        names = (field.name for field in fields(self._options_type))
        options = self._options_type(**{name: arguments[name] for name in names})
        generator = as_generator(arguments["rng"])
        self._set_up(cpu, options, options.initial_weights(generator))
        if options.dropout:
            self._dropout_seeds = seeds_after(generator)

    @classmethod
    def _implied_options(cls, arrays: Mapping[str, Array]) -> dict[str, Any]:
        return implied_options(arrays, cls._options_type.gates)

    @classmethod
    def from_state_dict(
        cls, weights: Mapping[str, Any], *, prefix: str = "", **options: Any
    ) -> Self:
        """Make a layer from weights under PyTorch's keys.

        >>> import numbakit as nk
        >>> model = {f"encoder.{key}": w for key, w in nk.LSTM(3, 5, 2).state_dict().items()}
        >>> nk.LSTM.from_state_dict(model, prefix="encoder.", batch_first=True)
        LSTM(3, 5, num_layers=2, batch_first=True)

        Parameters
        ----------
        weights : mapping
            The keys of `state_dict`, or those of a cell module, which lack ``_l0``. They give the
            sizes, the layers, the directions, the device and the dtype: float64 if any array is.
        prefix : str
            What the layer's keys begin with, dot included. Other keys are ignored.
        **options
            Those of the constructor that the weights do not reveal. An `RNN` needs `activation`.
        """
        given = select_layer(weights, prefix)
        arrays = {key: backend_of(value).as_array(value, key) for key, value in given.items()}
        known = [field.name for field in fields(cls._options_type)]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"{cls.__name__} has no option {unknown[0]!r} for given weights")
        if cls._options_type.gates == 1 and "activation" not in options:
            raise TypeError(
                "weights do not say whether a plain RNN used tanh or relu; state it, as in "
                "RNN.from_state_dict(weights, activation='tanh')"
            )
        checked = cls._options_type(**cls._implied_options(arrays) | options)
        return cls.__new__(cls)._set_up(backend_of(*given.values()), checked, given)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and options to a .safetensors file: whole, or not at all.

        `numbakit.load` reads it back, as a layer on the CPU.
        """
        saving.save(self.__getstate__(), path)

    def _step(self, x: Any, state: tuple[Any, ...], w: Mapping[str, Any]) -> Any:
        options: Any = self._stack.options
        check_keys(options, w)
        count, after = len(options.state_names), ()
        for layer, (end, names) in enumerate(options.shapes.items()):
            own = state[layer * count : (layer + 1) * count]
            x, own = options.cell(x, own, {name: w[name + end] for name in names})
            after += own
        return x, after

    def _arguments(self) -> list[str]:
        return [str(self.input_size), str(self.hidden_size), *self._changed_options(first=2)]


class LSTM(BuiltIn):
    """A long short-term memory network, with PyTorch's equations, weights and initialisation.

    >>> import numbakit as nk, numpy as np
    >>> lstm = nk.LSTM(input_size=3, hidden_size=5, rng=0)
    >>> y, (h, c) = lstm(np.ones((7, 2, 3)))
    >>> y.shape, h.shape
    ((7, 2, 5), (1, 2, 5))

    Parameters
    ----------
    input_size, hidden_size : int
        I, the width of a step's input, and H, that of the state.
    num_layers : int
        L, how many layers are stacked: at most 10,000.
    bias : bool
        Whether the gates have biases.
    batch_first : bool
        Whether batched inputs and outputs are (B, T, ...). States are not affected.
    dropout : float
        In `vjp`, the chance that an output of each layer but the last is zeroed.
    bidirectional : bool
        Whether each layer also runs backwards, with weights of its own.
    reverse : bool
        Whether a single direction runs from each row's last step to its first. The outputs stay in
        the order of the inputs.
    proj_size : int
        If not 0, `h` is projected to this size by ``weight_hr_l{k}``.
    peepholes : bool
        Whether the gates i, f and o see the cell, through the rows of ``weight_ch_l{k}``, (3, H).
    cell_clip : float, optional
        Keeps the cell within plus or minus this.
    activation, gate_activation : str
        What squashes the candidate and the cell, and what squashes the gates: "tanh", "sigmoid",
        "relu", "linear", "softsign", "hard_sigmoid" (slope 1/6, as in Keras 3 and PyTorch) or
        "legacy_hard_sigmoid" (slope 0.2, as in Keras 2 and ONNX).
    dtype : {float32, float64}
        That of the weights, the arithmetic and the results.
    engine : {"auto", "blas"}
        "auto" runs compiled loops over weights that are packed once, and gives the same bits for
        any number of threads. "blas" runs each step as BLAS products and pointwise kernels, as a
        GPU does under either name.
    rng : optional
        Draws the initial weights, and the dropout masks of a `vjp` that is given no `rng`: anything
        that `numpy.random.default_rng` takes.

    Notes
    -----
    The state is ``(h, c)``. A layer can be pickled, and called from many threads at once.
    """

    __module__ = "numbakit"  # pickles name the public class, which outlives any move of this file
    _options_type, gate_activation = LSTMOptions, option("gate_activation")
    proj_size, peepholes, cell_clip = map(option, ("proj_size", "peepholes", "cell_clip"))

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        reverse: bool = False,
        proj_size: int = 0,
        peepholes: bool = False,
        cell_clip: float | None = None,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        dtype: DTypeLike = np.float32,
        engine: str = "auto",
        rng: Any = None,
    ) -> None:
        self._initialise(locals())

    @classmethod
    def _implied_options(cls, arrays: Mapping[str, Array]) -> dict[str, Any]:
        return super()._implied_options(arrays) | {
            "proj_size": len(arrays.get("weight_hr_l0", ())),
            "peepholes": "weight_ch_l0" in arrays,
        }

    @classmethod
    def from_block(
        cls,
        w: Any,
        b: Any,
        *,
        wci: Any = None,
        wcf: Any = None,
        wco: Any = None,
        gate_order: str = "icfo",
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        **options: Any,
    ) -> Self:
        """Make a layer from the weights of TensorFlow's block ops, whose state is ``(c, h)``.

        >>> import numbakit as nk, numpy as np
        >>> nk.LSTM.from_block(np.zeros((3 + 5, 20)), np.zeros(20), cell_clip=3)
        LSTM(3, 5, dtype='float64', cell_clip=3.0)

        Parameters
        ----------
        w, b : array_like
            (I + H, 4 * H) with the input's rows first, and (4 * H,).
        wci, wcf, wco : array_like, (H,), optional
            The peepholes: all three, or none.
        gate_order : str
            "icfo" for ``BlockLSTM`` and ``LSTMBlockCell``; "ifco" for ``BlockLSTMV2``.
        forget_bias : float
            Is added to the forget gate's bias. ``BlockLSTMV2`` has none, so give it 0.
        cell_clip : float, optional
            As in TensorFlow, 0 or less means no clipping. The raw ops' default is 3.
        **options
            As for `from_state_dict`.
        """
        peepholes = {"wci": wci, "wcf": wcf, "wco": wco}
        arrays = from_lstm_block(w, b, peepholes, gate_order, as_real(forget_bias, "forget_bias"))
        is_off = cell_clip is None or as_real(cell_clip, "cell_clip") <= 0
        layer = cls.from_state_dict(arrays, cell_clip=None if is_off else cell_clip, **options)
        return layer._move(backend_of(w))


class GRU(BuiltIn):
    """A gated recurrent unit network, with PyTorch's equations, weights and initialisation.

    >>> import numbakit as nk, numpy as np
    >>> gru = nk.GRU(input_size=3, hidden_size=5, bidirectional=True, rng=0)
    >>> y, h = gru(np.ones((7, 2, 3)), lengths=[7, 4])
    >>> y.shape, h.shape
    ((7, 2, 10), (2, 2, 5))

    Parameters
    ----------
    input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, reverse
        As for `LSTM`.
    reset_after : bool
        Whether the reset gate acts after the recurrent product, as in PyTorch and Keras, or before
        it, as in TensorFlow's block op and by default in ONNX. Weights fit only their own form.
    activation, gate_activation, dtype, engine, rng
        As for `LSTM`.

    Notes
    -----
    The state is ``h``. A layer can be pickled, and called from many threads at once.
    """

    __module__ = "numbakit"
    _options_type, gate_activation = GRUOptions, option("gate_activation")
    reset_after = option("reset_after")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        reverse: bool = False,
        reset_after: bool = True,
        activation: str = "tanh",
        gate_activation: str = "sigmoid",
        dtype: DTypeLike = np.float32,
        engine: str = "auto",
        rng: Any = None,
    ) -> None:
        self._initialise(locals())

    @classmethod
    def from_block(cls, w_ru: Any, w_c: Any, b_ru: Any, b_c: Any, **options: Any) -> Self:
        """Make a layer with ``reset_after=False`` from the weights of ``GRUBlockCell``.

        >>> import numbakit as nk, numpy as np
        >>> nk.GRU.from_block(np.zeros((8, 10)), np.zeros((8, 5)), np.zeros(10), np.zeros(5))
        GRU(3, 5, dtype='float64', reset_after=False)

        Parameters
        ----------
        w_ru, w_c : array_like
            (I + H, 2 * H) and (I + H, H), with the input's rows first.
        b_ru, b_c : array_like
            (2 * H,) and (H,).
        **options
            As for `from_state_dict`.
        """
        if options.pop("reset_after", False):
            raise ValueError("reset_after = True does not fit the weights of a block op")
        arrays = from_gru_block(w_ru, w_c, b_ru, b_c)
        return cls.from_state_dict(arrays, reset_after=False, **options)._move(backend_of(w_ru))


class RNN(BuiltIn):
    """An Elman network, with the equations, weights and initialisation of `torch.nn.RNN`.

    >>> import numbakit as nk, numpy as np
    >>> y, h = nk.RNN(3, 5, activation="relu", rng=0)(np.ones((7, 2, 3)))
    >>> y.shape, h.shape
    ((7, 2, 5), (1, 2, 5))

    Parameters
    ----------
    input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, reverse
        As for `LSTM`.
    activation, dtype, engine, rng
        As for `LSTM`.

    Notes
    -----
    The state is ``h``. A layer can be pickled, and called from many threads at once.
    """

    __module__ = "numbakit"
    _options_type = CellOptions

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        activation: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        reverse: bool = False,
        dtype: DTypeLike = np.float32,
        engine: str = "auto",
        rng: Any = None,
    ) -> None:
        self._initialise(locals())
