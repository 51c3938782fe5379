"""Models that decode by graphs: on the stand-in for the driver, or with QTOOL_TEST_GPU=1 on a GPU."""

from dataclasses import replace

from qtool.kernels.gpu import optimizations, sampling_ops
from qtool.kernels.gpu.launch import Launch
from qtool.runtime.replay import checks, step_graphs
from qtool.runtime.replay.inputs import StepShape
from qtool.runtime.runners.cuda_graph import GraphRunner
from tests.helpers import fake_driver, gpu

SIZES = {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
}


def prepare(patch):
    """Make the interpreter quick, and return the stand-in driver. On a GPU, there is none."""
    gpu.skip_self_tests(patch)
    if gpu.DEVICE.type != "cpu":
        return None
    gpu.use_large_tiles(patch)
    patch.setattr(sampling_ops, "_SEGMENT_SIZE", 1 << 16)
    patch.setattr(checks, "check_sampling", lambda *arguments: None)
    return fake_driver.install(patch)


def only_shapes(patch, *sizes):
    """Capture graphs for these counts of tokens and sequences alone, since trying each takes two steps."""
    patch.setattr(step_graphs, "step_shapes", lambda cache: [StepShape(*size) for size in sizes])


def make_launches_dependent(patch):
    """Every launch then asks to start early, as many do on an sm_90. The stand-in runs them in turn."""
    run = Launch.run
    patch.setattr(optimizations, "_given_up", {})
    patch.setattr(
        Launch,
        "run",
        lambda launch: run(replace(launch, dependent=optimizations.enabled("dependent-launch"))),
    )


def runner(folder, capacity=8, slots=1):
    made = GraphRunner(gpu.decoder(folder, capacity, self_contained=True), slots)
    assert "cuda-graph" in made.kernels
    return made


def replays(runner):
    """Count each graph's replays since its check, by its tokens and sequences."""
    return {graph.layout.shape[:2]: graph.replays - 1 for graph in runner.graphs._graphs if graph.replays > 1}
