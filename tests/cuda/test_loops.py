"""A loop over time as one kernel: every way to share it out gives the CPU's results."""

import itertools

import numpy as np
import pytest

import numbakit as nk
from tests import devices
from tests.arrays import assert_near, assert_same
from tests.cells import cells, drawn, trained
from tests.structured import looped

pytestmark = pytest.mark.cuda

# (T, B, I, H). Neither fills its tiles, and the larger has several segments to a line.
SIZES = (3, 5, 2, 9) if devices.IS_SIMULATED else (9, 37, 11, 70)


def plans(gpu, monkeypatch, choose):
    """Let `choose` pick among all the plans that fit. Gives the list of those taken."""
    from numbakit.backends.cuda import teams

    taken = []

    def pick(*arguments):
        taken.append(choose(teams.possible_plans(*arguments)))
        return taken[-1]

    monkeypatch.setattr(teams, "best_plan", pick)
    return taken


def check_against_the_cpu(name, monkeypatch, dtype="f8", sizes=SIZES):
    (steps, batch, inputs, hidden), rng = sizes, np.random.default_rng(0)
    step, shapes, widths = cells(inputs, hidden)[name]
    weights, x = drawn(shapes, rng), rng.standard_normal((steps, batch, inputs))
    state, d_state = (tuple(rng.standard_normal((batch, n)) for n in widths) for _ in range(2))
    host = nk.Recurrent(step, weights, inputs, widths, dtype="f8")
    arguments = x, state, rng.standard_normal(host(x)[0].shape), d_state
    expected = trained(host, *arguments)
    with monkeypatch.context() as patch:
        patch.setattr(devices.available()["cuda"], "most_elements", 10**8)
        devices.mirror(devices.available()["cuda"], patch)
        found = trained(nk.Recurrent(step, weights, inputs, widths, dtype=dtype), *arguments)
    for own, right in zip(found, expected, strict=True):
        assert_near(own, right, 1e-11 if dtype == "f8" else 2e-5)
    return found


@pytest.mark.parametrize("name", ["amp", "normed_lstm", "denoiser"])
@pytest.mark.parametrize("is_resident", [True, False], ids=["resident", "streamed"])
def test_teams_of_several_members(gpu, monkeypatch, name, is_resident):
    def widest(possible):
        own = [plan for plan in possible if plan.is_resident == is_resident and plan.members < 20]
        return max(own, key=lambda plan: plan.members)

    taken = plans(gpu, monkeypatch, widest)
    check_against_the_cpu(name, monkeypatch)
    assert min(plan.members for plan in taken) > 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_tile_gives_the_same_bits(gpu, monkeypatch, dtype):
    from numbakit.backends.cuda import teams

    plans(gpu, monkeypatch, lambda possible: min(possible, key=lambda plan: plan.cycles))
    results, size = [], np.dtype(dtype).itemsize
    for tile in teams._TILES[size]:
        monkeypatch.setitem(teams._TILES, size, [tile])
        results.append(check_against_the_cpu("amp", monkeypatch, dtype))
    for first, second in itertools.pairwise(results):
        np.testing.assert_equal(first, second)


def test_rows_are_staged_in_turns_where_memory_is_short(gpu, monkeypatch):
    queue = devices.available()["cuda"].backend.queue
    room = 400 if devices.IS_SIMULATED else 20_000
    monkeypatch.setattr(queue, "card", queue.card._replace(processors=1, shared_bytes=room))
    taken = plans(gpu, monkeypatch, lambda possible: possible[0])
    check_against_the_cpu("amp", monkeypatch)
    assert any(plan.shares[0].batch < plan.rows for plan in taken)


@pytest.mark.parametrize("name", ["amp", "normed_lstm", "hard_gru"])
def test_long_steps_are_left_to_cublas(gpu, monkeypatch, launches, name):
    plans(gpu, monkeypatch, lambda possible: None)
    check_against_the_cpu(name, monkeypatch)
    assert launches
    assert not any(name.startswith("loop") for name in launches)


def test_a_long_loop_is_cut_into_launches_with_the_same_bits(gpu, monkeypatch, launches):
    """A display's watchdog would end a long one."""
    from numbakit.backends.cuda import teams

    plans(
        gpu, monkeypatch, lambda possible: max(possible, key=lambda p: (p.members < 20, p.members))
    )
    whole = check_against_the_cpu("amp", monkeypatch)
    loops = sum(name.startswith("loop") for name in launches)
    launches.clear()
    monkeypatch.setattr(teams, "_LONGEST_LAUNCH", 1)
    np.testing.assert_equal(check_against_the_cpu("amp", monkeypatch), whole)
    assert sum(name.startswith("loop") for name in launches) == loops * SIZES[0]


def test_launches_do_not_grow_with_the_steps(gpu, launches):
    layer, counts = nk.LSTM(2, 5, 3, bidirectional=True).to("cuda"), []
    for steps in (2, 6 if devices.IS_SIMULATED else 800):
        (y, _), pullback = layer.vjp(gpu.to_device(np.ones((steps, 1, 2), "f4")))
        pullback(y)
        counts.append(sum(name.startswith(("loop", "nest")) for name in launches))
        assert sum(name.startswith("loop") for name in launches) == 12
        launches.clear()
    assert counts[0] == counts[1]


@pytest.mark.parametrize("has_state", [False, True], ids=["nests", "loop"])
def test_a_long_step_keeps_to_the_limit_on_parameters(gpu, monkeypatch, rng, has_state):
    def step(x, state, w):
        y = state[0] if has_state else x["0"][:, 0]
        for n, part in itertools.product(range(0, 4, 2), x.values()):
            y = np.clip(y, part[:, n], part[:, n + 1])
        return y, (y,) * has_state

    monkeypatch.setattr("numbakit.backends.cuda.narrow._MOST_NODES", 0)
    arities, kind = [], type(devices.available()["cuda"].backend.queue)
    launch = kind.launch
    monkeypatch.setattr(kind, "launch", lambda *a: (arities.append(a[1].arity), launch(*a))[1])
    x = {str(n): part for n, part in enumerate(rng.standard_normal((127, 2, 3, 20), "f4"))}
    layer = nk.Recurrent(step, {}, dict.fromkeys(x, 20), [()] * has_state).to("cuda")
    y = layer({key: gpu.to_device(part) for key, part in x.items()})[0]
    assert_same(y.copy_to_host(), looped(step, {}, x, (np.zeros(3, "f4"),) * has_state)[0])
    assert max(arities) <= 512


@pytest.mark.parametrize(("cycles", "count"), [(1 << 26, 1), (1, 5)], ids=["whole", "cut"])
def test_a_narrow_step_has_a_thread_for_each_row(gpu, launches, monkeypatch, rng, cycles, count):
    monkeypatch.setattr("numbakit.backends.cuda.teams._LONGEST_LAUNCH", cycles)

    def step(x, state, w):
        past, rate = state
        y = np.tanh(x[:, 0] - (x[:, 1:] * past).sum(axis=1) * np.exp(rate))
        return np.log1p(y * y), (np.concatenate([y[:, None], past[:, :-1]], axis=1), rate)

    x, state = rng.standard_normal((5, 7, 4)), (rng.standard_normal((7, 3)), rng.random(7))
    layer = nk.Recurrent(step, {}, 4, (3, ()), dtype="f8").to("cuda")
    y, last = layer(gpu.to_device(x), tuple(map(gpu.to_device, state)))
    assert sum(name.startswith(("loop", "nest")) for name in launches) == count
    expected = looped(step, {}, x, state)
    for ours, theirs in zip((y, *last), (expected[0], *expected[1]), strict=True):
        assert_near(ours.copy_to_host(), theirs, 1e-12)
