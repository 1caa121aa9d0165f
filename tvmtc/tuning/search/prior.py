"""What is known before measuring: the performance model, corrected by trees that were trained on the shipped logs.

The trees ship as plain arrays, one file for each architecture, since XGBoost's own files depend on its version.
`python scripts/ship_logs.py` makes them again.
"""

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvmtc import paths
from tvmtc.errors import UserError
from tvmtc.kernels.candidate import TVMTC
from tvmtc.kernels.catalogue import TEMPLATES
from tvmtc.record.log import ranked
from tvmtc.record.trial import Trial
from tvmtc.rewrite.variant import Variant
from tvmtc.tuning.search.features import describe, is_modelled
from tvmtc.tuning.search.model import fit, importance
from tvmtc.workload.cards import CARDS

FORMAT = 1
FOLDER = Path(__file__).with_name("priors")
_FULL_SAY = 80  # trials; a layer with more does not count for more
_TREES, _DEPTH = 200, 8
_SETTINGS = {"max_depth": _DEPTH, "eta": 0.1, "colsample_bytree": 0.6, "min_child_weight": 2}


@dataclass(frozen=True)
class Prior:
    sm: int = 0  # the architecture. One that has no trees is left to the performance model.

    @property
    def stamp(self) -> str:
        """It changes with whatever may change a prediction."""
        return f"{_code()} {load(self.sm).get('digest')}"

    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Logarithms of microseconds. A template that no log has is left to the performance model."""
        if not (trees := load(self.sm)):
            return rows[:, 0]
        if (trees["format"], trees["width"]) != (FORMAT, rows.shape[1]):
            raise UserError("the cost model was trained on other features", "run `python scripts/ship_logs.py`")
        return np.asarray(rows[:, 0] + _evaluate(trees, rows) * np.isin(rows[:, 1], trees["templates"]))


@functools.cache
def _code() -> str:
    return paths.fingerprint("tuning")


@functools.cache
def load(sm: int) -> dict[str, np.ndarray]:
    if not (file := FOLDER / f"sm{sm}.npz").exists():
        return {}
    with np.load(file) as arrays:
        return dict(arrays)


def _evaluate(trees: dict[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Each tree is complete. Its root is node 1, and the children of node n are 2n and 2n + 1."""
    total, every = np.zeros(len(rows), np.float32), np.arange(len(rows))
    for features, thresholds, leaves in zip(trees["features"], trees["thresholds"], trees["leaves"], strict=True):
        node = np.ones_like(every)
        for _ in range(_DEPTH):
            node = 2 * node + (rows[every, features[node]] >= thresholds[node])
        total += leaves[node - len(leaves)]
    return total


class Examples(NamedTuple):
    """The measured kernels of one variant on one card."""

    rows: np.ndarray
    times_us: np.ndarray


def examples(trials: Iterable[Trial]) -> dict[int, list[Examples]]:
    """By architecture."""
    groups: dict[tuple[str, Variant], list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.candidate.strategy == TVMTC and not trial.candidate.variant.dependent:
            groups[trial.setting.gpu, trial.candidate.variant].append(trial)
    found = defaultdict(list)
    for (card, variant), group in groups.items():
        gpu, valid = CARDS[card], ranked(group)
        plans = [TEMPLATES[x.candidate.template](variant.inner, gpu, x.candidate.schedule) for x in valid]
        if is_modelled(plans):
            found[gpu.sm].append(Examples(describe(plans, variant), np.array([x.time_us for x in valid])))
    return found


def digest(groups: list[Examples]) -> str:
    """Of all that training reads. Trees with another are stale."""
    data = b"".join(array.tobytes() for group in groups for array in group)
    return hashlib.sha256(repr((_FULL_SAY, _TREES, _SETTINGS)).encode() + data).hexdigest()


def train(groups: list[Examples]) -> tuple[dict[str, Any], Any]:
    """The arrays of a file, and the booster that they come from."""
    table, logs = np.concatenate([x.rows for x in groups]), [np.log(x.times_us) for x in groups]
    weights = np.concatenate([importance(each) * min(1, _FULL_SAY / len(each)) for each in logs])
    booster = fit(table, np.concatenate(logs) - table[:, 0], weights, _TREES, _SETTINGS)
    shape = (_TREES, 2**_DEPTH)
    features, thresholds, leaves = np.zeros(shape, "u1"), np.full(shape, np.inf, "f4"), np.zeros(shape, "f2")

    def store(tree: int, at: int, node: dict[str, Any]) -> None:
        if "leaf" in node:  # an infinite threshold leads on to the left
            leaves[tree, (at << _DEPTH + 1 - at.bit_length()) - 2**_DEPTH] = node["leaf"]
            return
        features[tree, at], thresholds[tree, at] = int(node["split"].removeprefix("f")), node["split_condition"]
        for child in node["children"]:
            store(tree, 2 * at + (child["nodeid"] == node["no"]), child)

    for tree, text in enumerate(booster.get_dump(dump_format="json")):
        store(tree, 1, json.loads(text))
    about = {"format": FORMAT, "digest": digest(groups), "width": table.shape[1], "templates": np.unique(table[:, 1])}
    return {**about, "features": features, "thresholds": thresholds, "leaves": leaves}, booster
