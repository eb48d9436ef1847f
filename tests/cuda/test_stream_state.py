"""A stream's state on a GPU, whose arrays cannot be made read-only."""

import copy

import numpy as np
import pytest

import numbakit as nk

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "use",
    [
        lambda stream, x: stream.step(x[0]),
        lambda stream, x: stream(x),
        lambda stream, x: stream.reset([1]),
        lambda stream, x: stream.state,
        lambda stream, x: copy.copy(stream),
    ],
)
def test_the_next_use_refuses_a_write(gpu, use):
    stream, x = nk.LSTM(3, 4).to("cuda").stream(2), gpu.to_device(np.ones((1, 2, 3), "f4"))
    nk.strided_slice_assign(stream.state[1], np.s_[:, 0], 1.0)
    with pytest.raises(ValueError, match=r"read-only copy.*stream.reset\(rows, state\)"):
        use(stream, x)
    assert not stream.state[1].copy_to_host().any()


def test_assigning_an_edited_copy_does_not_wait(gpu, launches):
    stream = nk.GRU(3, 4).to("cuda").stream(2)
    nk.strided_slice_assign(h := stream.state, np.s_[:, 0], 1.0)
    stream.state = h
    stream.reset([1])
    assert "download" not in launches
    assert stream.state.copy_to_host()[0, :, 0].tolist() == [1, 0]
