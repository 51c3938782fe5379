"""Models whose forward is transformers' own code, for the families that qtool's decoder lacks.

transformers builds the modules without any weights (`skeleton.py`). Each weight is a stand-in (`lazy.py`)
that asks the current `ForwardPass` for its values, or for its product with an input. One short run on made-up
weights (`probe.py`) shows which blocks and linears the model has, so no family needs a table.
"""
