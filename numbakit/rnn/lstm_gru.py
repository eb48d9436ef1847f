"""The LSTM and the GRU."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from numbakit.core.host import Array
from numbakit.core.scalars import as_real
from numbakit.rnn import weights
from numbakit.rnn.layer import Layer, option
from numbakit.rnn.options import GRUOptions, LSTMOptions


class LSTM(Layer):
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
    dtype : {float32, float64}
        That of the weights, the arithmetic and the results.
    engine : {"auto", "blas"}
        "auto" runs compiled loops over weights that are packed once, and gives the same bits for
        any number of threads. "blas" runs each step as a BLAS product and a gate kernel, as a GPU
        does under either name.
    rng : optional
        Draws the initial weights, and the dropout masks of a `vjp` that is given no `rng`: anything
        that `numpy.random.default_rng` takes.

    Notes
    -----
    The state is ``(h, c)``. A layer can be pickled, and called from many threads at once.
    """

    __module__ = "numbakit"  # pickles name the public class, which outlives any move of this file
    _options_type, _gates = LSTMOptions, 4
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
        dtype: DTypeLike = np.float32,
        engine: str = "auto",
        rng: Any = None,
    ) -> None:
        sizes, own = (input_size, hidden_size, num_layers), (proj_size, peepholes, cell_clip)
        shared = bias, batch_first, dropout, bidirectional, reverse, dtype, engine
        given: tuple[Any, ...] = sizes + shared + own
        self._initialise(LSTMOptions(*given), rng)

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
        arrays = weights.from_lstm_block(
            w, b, peepholes, gate_order, as_real(forget_bias, "forget_bias")
        )
        is_off = cell_clip is None or as_real(cell_clip, "cell_clip") <= 0
        layer = cls.from_state_dict(arrays, cell_clip=None if is_off else cell_clip, **options)
        return layer._beside(w)


class GRU(Layer):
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
    dtype, engine, rng
        As for `LSTM`.

    Notes
    -----
    The state is ``h``. A layer can be pickled, and called from many threads at once.
    """

    __module__ = "numbakit"
    _options_type, _gates = GRUOptions, 3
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
        dtype: DTypeLike = np.float32,
        engine: str = "auto",
        rng: Any = None,
    ) -> None:
        shared = bias, batch_first, dropout, bidirectional, reverse, dtype, engine
        self._initialise(GRUOptions(input_size, hidden_size, num_layers, *shared, reset_after), rng)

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
        arrays = weights.from_gru_block(w_ru, w_c, b_ru, b_c)
        return cls.from_state_dict(arrays, reset_after=False, **options)._beside(w_ru)
