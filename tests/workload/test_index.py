"""Simplifying an index never changes its value."""

import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tvmtc.graph.ops import views
from tvmtc.graph.steps import Buffer
from tvmtc.graph.storing import Store
from tvmtc.graph.value import held_in
from tvmtc.workload import extent
from tvmtc.workload.evaluate import evaluate
from tvmtc.workload.formula import Formula
from tvmtc.workload.index import as_value, axes, clamp, confine, flatten, inside, substitute

SHAPE = (5, 8, 3)
STEPS = st.tuples(
    st.sampled_from(["add", "scale", "axis", "divide", "rest", "clamp"]), st.sampled_from([1, 2, 3, 4, 8, 12])
)


def values(formula):
    return evaluate(formula, SHAPE, None)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(STEPS, max_size=7), st.sampled_from([1, 3, 4, 16]))
def test_arithmetic_agrees_with_numpy(steps, size):
    grids, variables = np.indices(SHAPE), axes(SHAPE)
    index, want = variables[0] * 8 - variables[1] * 4, grids[0] * 8 - grids[1] * 4
    for step, n in steps:
        if step == "clamp":
            index, want = clamp(index, n), np.clip(want, 0, n - 1)
        elif step == "axis":
            index, want = index + variables[n % 3] * n, want + grids[n % 3] * n
        else:
            work = {"add": lambda x, n: x + (n - 6), "scale": lambda x, n: x * (n - 3), "divide": lambda x, n: x // n}
            index, want = (work.get(step, lambda x, n: x % n)(x, n) for x in (index, want))
    assert (values(as_value(index)) == want).all()
    assert index.bounds[0] <= want.min() and want.max() <= index.bounds[1]
    assert (values(inside(index, size)) == (within := (want >= 0) & (want < size))).all()
    kept = values(as_value(confine(index, size)))
    assert (kept[within] == want[within]).all() and kept.min() >= 0 and kept.max() < size
    mirrored = substitute(as_value(index), {variables[1].operands[0]: variables[1] * -1 + 7})
    assert (values(mirrored) == want[:, ::-1]).all()


def test_arithmetic_with_sizes_that_vary_holds_at_each_of_their_values():
    a, b, rng = extent.ranged("a", 1, 6), extent.ranged("b", 4, 12, 2), random.Random(0)
    shape, sizes = (a, (b + 3) // 4, b), [1, 2, 3, 4, a, b, a * b, (b + 3) // 4, 2 * a + 1, b // 2]
    steps = [
        lambda x, n, other, clip: x + other * n,
        lambda x, n, other, clip: x * (n - 3) - n,
        lambda x, n, other, clip: x // n,
        lambda x, n, other, clip: x % n,
        lambda x, n, other, clip: clip(x, n),
    ]
    for _ in range(150):
        drawn = [(rng.choice(steps), rng.choice(sizes), rng.randrange(3)) for _ in range(rng.randint(1, 4))]
        index, size = flatten(axes(shape), shape), rng.choice(sizes)
        for step, n, axis in drawn:
            index = step(index, n, axes(shape)[axis], clamp)
        formulas = as_value(index), inside(index, size), as_value(confine(index, size))
        point = {"a": rng.randint(1, 6), "b": rng.randrange(4, 13, 2)}
        fixed, limit, (low, high) = extent.at((shape, size, index.bounds), point)
        want = np.arange(np.prod(fixed)).reshape(fixed)
        for step, n, axis in drawn:
            want = step(want, extent.at(n, point), np.indices(fixed)[axis], lambda x, n: np.clip(x, 0, n - 1))
        got, within, kept = (Formula(shape, "int32", x, ()).at(point).reference({}).reshape(fixed) for x in formulas)
        assert (got == want).all() and low <= want.min() and want.max() <= high
        assert (within == ((want >= 0) & (want < limit))).all()
        assert (kept == want)[within == 1].all() and kept.min() >= 0 and kept.max() < limit


def test_views_that_undo_each_other_need_no_kernel():
    stored = held_in(buffer := Buffer(120, "float16"), "float16", SHAPE, "float16")
    x = views.transpose.rule(views.reshape.rule(stored, shape=(4, 10, 3)), order=(2, 0, 1))
    back = views.reshape.rule(views.transpose.rule(x, order=(1, 2, 0)), shape=(6, 20))
    assert Store()(back, "", "float16", (0, 1))[0] is buffer
    assert Store()(x, "", "float16", (0, 1, 2))[0].step.sources == (buffer,)
