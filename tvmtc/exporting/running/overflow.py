"""Find the kernel at which a model's values stop being finite."""

from typing import TYPE_CHECKING

import numpy as np

from tvmtc.errors import UserError
from tvmtc.text import printable
from tvmtc.workload.arrays import Arrays

if TYPE_CHECKING:
    from tvmtc.exporting.running.runtime import Model


def require_finite(model: "Model", inputs: Arrays, outputs: Arrays) -> None:
    """Outputs may hold NaN or Inf only if the inputs did."""
    spoilt = [name for name, y in outputs.items() if not np.isfinite(y).all()]
    if not spoilt or not all(np.isfinite(x).all() for x in inputs.values()):
        return
    results = zip((bound := model.bind(inputs)).launches, bound.results(), strict=True)
    first = next((launch.name for launch, y in results if not np.isfinite(y).all()), spoilt[0])
    raise UserError(
        f"the output '{printable(spoilt[0], 60)}' holds NaN or Inf, first computed by '{printable(first, 60)}'",
        "if fp16 overflowed, export it with --calibrate and inputs like these",
    )
