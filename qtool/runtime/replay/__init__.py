"""A decoder's steps on a GPU as recorded programs, which Python and a CUDA artifact both replay as graphs.

inputs.py gives a step's shape, and what its caller writes. recording.py lists its launches, and
activations.py gives their tensors addresses. From there, export/aoti/launch_plan.py writes an artifact's
plan, and graph.py makes a graph that Python replays. step_graphs.py holds a model's graphs, once they have
passed checks.py.
"""
