import itertools
import json
import operator
import pickle
import random

import numpy as np
import pytest

from tvmtc.workload import extent
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import Extent, Varies, ranged

H, W, N = ranged("h", 256, 1024), ranged("w", 256, 1024, 32), ranged("n", 1, 8)
SMALL = {"a": (3, 40, 1), "b": (4, 36, 4), "c": (1, 3, 1)}
POINTS = list(itertools.product(*(range(low, high + 1, step) for low, high, step in SMALL.values())))
GRID = dict(zip(SMALL, np.array(POINTS).T, strict=True))


def drawn(rng, depth):
    """A size, and its value at each point."""
    if not depth:
        name, number = rng.choice(list(SMALL)), rng.randint(-3, 9)
        return (ranged(name, *SMALL[name]), GRID[name]) if rng.random() < 0.7 else (number, GRID[name] * 0 + number)
    (a, first), (b, second) = drawn(rng, depth - 1), drawn(rng, rng.randrange(depth))
    function = rng.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max])
    if function in (min, max):
        pair = (extent.smaller, np.minimum) if function is min else (extent.larger, np.maximum)
        return pair[0](a, b), pair[1](first, second)
    if function in (operator.floordiv, operator.mod) and (second.min() < 1 or rng.random() < 0.7):
        b = second = rng.choice([2, 3, 4, 8, -2])
    return function(a, b), function(first, second)


def test_random_arithmetic_has_the_values_and_the_ends_of_ints():
    rng = random.Random(0)
    for _ in range(300):
        size, values = drawn(rng, 3)
        assert np.all(extent.fold(size, lambda x: GRID[x.name], np.minimum, np.maximum) == values), size
        assert (extent.least(size), extent.most(size)) == (values.min(), values.max()), size
        assert not np.any(values % (extent.divisor(size) or 1))
        point = dict(zip(SMALL, POINTS[place := rng.randrange(len(POINTS))], strict=True))
        assert extent.at(size, point) == eval(str(size), point) == values[place]
        assert extent.same(extent.decode(json.loads(json.dumps(extent.encode(size)))), size)
        assert pickle.loads(pickle.dumps(size)) == size


def test_one_size_has_one_form():
    assert ((H + 1) // 2 + 1) // 2 == (H + 3) // 4 == -(-H // 4)
    assert (W + 1) // 2 * 2 == W and str(W // 8) == "(w//32)*4"
    assert N * (H // 2 + 1) * W * 64 // ((H // 2 + 1) * 8) == N * W * 8
    assert (H * W - 1) // W == H - 1
    assert type(H - H) is type(W % 32) is type(ranged("h", 30, 40, 32)) is int
    assert extent.same(H // 2 + (H + 1) // 2, H) and not extent.same(H // 2 * 2, H)
    assert extent.divides(H, H * W) and extent.divides(16, W) and not extent.divides(2, H)


def test_comparisons_answer_only_for_the_whole_range():
    assert H > 255 and H * W >= W * 256 and 0 <= H % 2 < 2 and H and min(H, H // 2) == H // 2
    for question in (lambda: H > 256, lambda: H < W, lambda: bool(H % 2), lambda: 5 // (N - 1)):
        with pytest.raises(Varies):
            question()
    assert not extent.always(lambda: H > 256)
    for number in (int, float, range):
        with pytest.raises(TypeError):
            number(H)


def test_an_operator_holds_extents():
    def conv(n, h, w):
        return Conv(batch=n, in_channels=3, out_channels=8, image=(h, w), window=(3, 3), stride=2, padding=1)

    assert isinstance(conv(N, H, W).pixels, Extent)
    assert [x.name for x in conv(N, H, W).symbols] == ["h", "n", "w"]
    assert conv(N, H, W).at({"n": 2, "h": 301, "w": 320}) == conv(2, 301, 320)
    assert extent.typical(conv(N, H, W)) == conv(3, 512, 512)
    assert conv(N, H, W).key != conv(N, H, ranged("w", 256, 512, 32)).key
