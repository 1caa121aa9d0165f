"""What is picked for a card that is not at hand must compute the right thing on the one that is."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.cases import FEATURES, candidate_of, case
from tests.kernels.test_templates import Device
from tests.retargeting import retargeted
from tvmtc.graph.load import load
from tvmtc.graph.sample import write_resnet50
from tvmtc.kernels.candidate import TVMTC
from tvmtc.kernels.catalogue import plans
from tvmtc.record.log import History
from tvmtc.record.measurement import VALID
from tvmtc.rewrite.variant import Variant
from tvmtc.toolchain import driver
from tvmtc.tuning.assignment import assign
from tvmtc.tuning.builder.pool import Builders
from tvmtc.tuning.measure.runner import Runner
from tvmtc.tuning.picker import Picker
from tvmtc.tuning.search.prior import Prior
from tvmtc.tuning.search.ranking import Ranking
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import Conv

T4 = CARDS["t4"]
_BEYOND_TURING = "bf16|tf32|cluster|halo|pooled|normed|gated|few wgrad|wgrad large tile"
ON_TURING = [name for name in FEATURES if name.startswith(("mma", "few")) and not re.search(_BEYOND_TURING, name)]
EMULATED = ("mma whole steps", "mma spread uint8", "mma persistent", "few int8", "mma wgrad")


@pytest.fixture(scope="module")
def emulated_t4(emulated):
    device = Device(T4, {**emulated, "TVMTC_EMULATOR_GPU": "t4"})
    with contextlib.closing(device.worker):
        yield device


@pytest.fixture(scope="module")
def local_t4():
    device = Device(retargeted(T4, driver.local_gpu()), {})
    with contextlib.closing(device.worker):
        yield device


@pytest.mark.parametrize("feature", EMULATED)
def test_turing_agrees_with_numpy(emulated_t4, feature):
    emulated_t4.check(*case(feature, 0, T4))


@pytest.mark.gpu
@pytest.mark.parametrize("feature", ON_TURING)
def test_turings_instructions_agree_with_numpy_on_this_card(local_t4, feature):
    local_t4.check(*case(feature, 0, local_t4.gpu))


def check_half_sums(device, template):
    """Sums that stayed in fp16 throughout would be past the upper bound, and fp32 ones under the lower."""
    channels, window = {"mma": (512, 3), "few": (8, 7)}[template]
    conv = Conv(in_channels=channels, out_channels=24, image=(9, 10), window=window, bias=True, half_sums=True)
    plan = next(x for x in plans(conv, replace(device.gpu, sms=1)) if x.template == template)
    _, (got, again), want = device.call("run", candidate_of(Variant(conv), plan), replace(device.gpu, sms=1))
    error = np.sqrt(np.mean((got - want) ** 2) - np.mean((want.astype("f2") - want) ** 2))
    assert 1e-4 < error < 6e-4 and np.array_equal(got, again)


@pytest.mark.parametrize("template", ["mma", "few"])
def test_fp16_sums_lose_little_however_deep_they_are(emulated_t4, template):
    check_half_sums(emulated_t4, template)


@pytest.mark.gpu
@pytest.mark.parametrize("template", ["mma", "few"])
@pytest.mark.parametrize("name", ["t4", "rtx3090"])
def test_fp16_sums_lose_little_on_this_card(name, template):
    device = Device(retargeted(CARDS[name], driver.local_gpu()), {})
    with contextlib.closing(device.worker):
        check_half_sums(device, template)


@pytest.mark.parametrize(("batch", "spreads"), [(1, True), (32, False)])
def test_a_late_layer_is_spread_only_where_the_chip_would_idle(batch, spreads):
    conv = Conv(batch=batch, in_channels=512, out_channels=512, image=(7, 7), window=3, padding=1)
    (favourite, _), *_ = Ranking(Variant(conv), CARDS["rtx3090"], Prior()).favourites(1)
    assert ("spread" in favourite.schedule) == spreads


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(("name", "dtype"), [("rtx3090", None), ("t4", None), ("t4", "int8")])
def test_another_cards_picks_are_right_when_recompiled_for_this_one(tmp_path, name, dtype, batch):
    write_resnet50(tmp_path / "resnet.tflite")
    card, layers = retargeted(CARDS[name], driver.local_gpu()), load(tmp_path / "resnet.tflite", batch=batch).layers
    with contextlib.closing(Runner(30)) as runner, Builders(card) as builders:
        assignments = [assign(layer, card, TVMTC, dtype=dtype, pad=None, connected=True) for layer in layers]
        picks = [choice.candidate for choice in Picker(builders, History(), History()).pick(assignments)]
        for pick, program in [(pick, builders.program(pick)) for pick in picks]:
            measured = runner.measure(program.result()).result()
            assert measured.outcome == VALID, (pick, measured)
    assert len(picks) == 22 and all(pick.strategy == TVMTC for pick in picks)
