"""What would keep a `TransformersModel` from being calibrated, found while the job is planned."""

import logging

from qtool.errors import InputError
from qtool.models.config import HEAD
from qtool.models.pretrained import Pretrained
from qtool.models.transformers.model import TransformersModel
from qtool.quantize.plan import Plan
from qtool.quantize.sources.transformers.experiments import needs_every_output

log = logging.getLogger(__name__)


def check_can_calibrate(model: Pretrained, plan: Plan) -> None:
    assert isinstance(model, TransformersModel)
    probe = model.probe
    needs_every_output(probe)  # This refuses blocks that cannot be run one at a time.
    if any(probe.calls[block] > 1 for block in probe.blocks):
        log.warning("This model runs its blocks several times, and each is calibrated on its first run.")
    head = plan.recipes.get(HEAD)
    is_head_multiplied = any(use.name == f"{HEAD}.weight" for use in probe.uses)
    if head and head.calibrated and not is_head_multiplied:
        raise InputError(
            "This model's code changes its head before use, so the head cannot be calibrated. "
            "Quantize it with the 'head' key, which only rounds."
        )
