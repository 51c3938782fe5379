"""Who an output is for: a format's limits narrowed to what its consumer runs."""

from dataclasses import dataclass

from qtool.export.sizes import Contents
from qtool.export.target import Settings, Target
from qtool.formats.consumers import Consumer, readers_of
from qtool.models.pretrained import Pretrained
from qtool.models.ranks import split_limits
from qtool.spec.limits import Limits


@dataclass(frozen=True)
class Delivery:
    """A model on its way to a target. `named` is the consumer that --for gave, if any."""

    model: Pretrained
    target: Target
    settings: Settings
    named: Consumer | None = None

    @property
    def limits(self) -> Limits:
        """What a plan must keep within, and what a quantized checkpoint is held to."""
        return split_limits(self.target.limits, self.model.config, self.settings.ranks)

    def consumer(self, contents: Contents) -> Consumer | None:
        """The consumer that will run these contents, or None if only qtool does. It may refuse them."""
        return self.named or next(iter(readers_of(self.target.name)), None)
