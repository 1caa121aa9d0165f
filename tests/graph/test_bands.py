"""How a range of shapes is split."""

import math

import pytest

from tvmtc.graph.bands import bands_of
from tvmtc.workload.extent import at, most, ranged, symbols


def test_a_wide_range_gets_round_shapes():
    shape = (ranged("n", 1, 8), 3, ranged("h", 256, 1024), ranged("w", 256, 1024, 32))
    assert [at(shape, x.typical) for x in bands_of([shape])] == [(6, 3, 768, 768), (3, 3, 512, 512), (1, 3, 320, 320)]
    assert not bands_of([(8, 3, 224, 224)])


@pytest.mark.parametrize("ends", [(1, 2, 1), (7, 8, 1), (1, 7, 1), (32, 64, 32), (3, 3000, 3), (1, 2**20, 1)])
def test_each_band_serves_its_typical_shape(ends):
    shapes = [(1, 8, ranged("h", *ends), ranged("w", 4, 6)), (5,)]
    bands, total = bands_of(shapes), sum(map(math.prod, shapes))
    assert 1 <= len(bands) <= 4 and bands[0].elements == most(total)
    for band, below in zip(bands, [*(x.elements for x in bands[1:]), 0], strict=True):
        assert below < at(total, band.typical) <= band.elements
        for values in (band.typical, *band.others):
            assert all(values[x.name] in range(x.least, x.most + 1, x.step) for x in symbols(shapes))
