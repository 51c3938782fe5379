"""Models whose forward is transformers' own code, for the families that qtool's decoder lacks.

transformers builds the modules without any weights (`skeleton.py`). Each weight is a stand-in (`lazy.py`)
that asks the current `ForwardPass` for its values, or for its product with an input. One short run on made-up
weights (`probe.py`) shows which blocks and linears the model has, so no family needs a table.
"""

import logging

# transformers imports torchao if that is installed. qtool needs neither its libraries nor its enums here.
logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())
