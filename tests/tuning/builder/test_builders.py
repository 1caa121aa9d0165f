import os

import pytest

from tests.runs import CONV
from tvmtc import paths
from tvmtc.kernels.candidate import Candidate
from tvmtc.kernels.catalogue import plans
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.builder import cache, compile
from tvmtc.tuning.builder.compile import build, program
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.search.prior import Prior
from tvmtc.worker import Failed
from tvmtc.workload.cards import CARDS

GPU = CARDS["rtx3090"]
PLAN = plans(CONV, GPU)[0]
CANDIDATE = Candidate.of(Variant(CONV), "tvmtc", PLAN.template, PLAN.knobs)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMTC_CACHE", str(tmp_path))


def test_a_ranking_is_kept_for_the_very_same_question(monkeypatch):
    question = {"variant": Variant(CONV), "prior": Prior(90), "count": 2, "gpu": CARDS["h100"], "asked": None}
    first = compile.favourites(**question)
    monkeypatch.setattr(compile, "Ranking", None)
    assert compile.favourites(**question) == first != []
    for other in ({"prior": Prior()}, {"count": 3}, {"gpu": GPU}, {"variant": Variant(CONV, pad=32)}, {"form": b"x"}):
        with pytest.raises(TypeError, match="not callable"):
            compile.favourites(**question | other)


def test_the_cache_is_used_and_kept_apart_by_card():
    artifact = build(CANDIDATE, GPU)
    inode = (artifact.folder / "kernel").stat().st_ino
    assert (build(CANDIDATE, GPU), (artifact.folder / "kernel").stat().st_ino) == (artifact, inode)
    assert build(CANDIDATE, CARDS["a100"]).folder != artifact.folder


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:999] + b"flipped" + data[1006:]])
def test_a_damaged_file_in_the_cache_is_made_again(damage):
    folder, cubin = program(CANDIDATE, GPU).kernel.folder, build(CANDIDATE, GPU).cubin
    library = (folder / "kernel.so").read_bytes()
    for file in folder.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert (program(CANDIDATE, GPU).kernel.library.read_bytes(), build(CANDIDATE, GPU).cubin) == (library, cubin)


def test_a_builder_outlives_a_bad_candidate():
    with Builders(GPU, jobs=1) as builders:
        with pytest.raises(Failed, match="gone"):
            builders.build(Candidate.of(Variant(CONV), "tvmtc", "gone", {})).result()
        assert builders.try_program(CANDIDATE, 300, lambda: False).result() is None
        assert "HMMA" in builders.listing(CANDIDATE).result().sass


def test_the_least_recently_used_kernels_are_evicted(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_KERNELS", 2)
    for name, used in {"a": 3, "b": 1, "c": 2}.items():
        (paths.cache("kernels") / name).mkdir()
        os.utime(paths.cache("kernels") / name, (used, used))
    cache.evict()
    assert sorted(path.name for path in paths.cache("kernels").iterdir()) == ["a", "c"]
