"""No failure deletes calibrated work or a finished output, and the message says where they are."""

import json
import os
import re
from pathlib import Path

import pytest

from qtool.checkpoint.shards import ShardWriter
from qtool.errors import CheckError, InputError
from qtool.quantize.loop import BlockLoop
from qtool.system.output import staged, staging

GPTQ = {"linear:int4-gptq": {"calibration_limit": 4, "calibration_seq_length": 32}}


@pytest.fixture
def quantize(qtool, model):
    """Runs until the block `stop` raises `failure`, and returns the result and the blocks that it solved."""

    def run(*options, spec=GPTQ, stop=None, failure=KeyboardInterrupt):
        solved = []
        solve = BlockLoop._block

        def watched(loop, index):
            if index == stop:
                raise failure
            solved.append(index)
            return solve(loop, index)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(BlockLoop, "_block", watched)
            return qtool("quantize", model, "--quant", spec, "-o", "out", *options), solved

    return run


@pytest.mark.slow
@pytest.mark.parametrize("failure", [InputError("Bad."), CheckError("Bad."), ValueError("A bug.")])
def test_calibrated_blocks_outlive_any_failure(quantize, failure):
    result, _ = quantize("--json", stop=1, failure=failure)
    assert str(Path(".out.partial").absolute()) in json.loads(result.out)["error"]["message"]
    result, solved = quantize()
    assert (result.code, solved) == (0, [1])
    assert list(Path().iterdir()) == [Path("out")]


@pytest.mark.slow
@pytest.mark.parametrize("spec", [GPTQ, "int4"], ids=["calibrated", "rounded"])
def test_a_model_over_the_kl_limit_is_not_quantized_again(quantize, spec):
    quantize("--max-kl", 1e-9, spec=spec)[0].refused(4, "blocks are kept in")
    result, solved = quantize("--max-kl", "none", spec=spec)
    assert (result.code, solved) == (0, [])
    assert list(Path().iterdir()) == [Path("out")]


def test_a_rounding_whose_source_is_refused_halfway_leaves_nothing(quantize):
    result, _ = quantize("-o", "a/b/out", spec="int8", stop=1, failure=InputError("Bad."))
    assert result.code == 2
    assert "kept" not in result.err
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_other_inputs_leave_the_first_runs_blocks_alone(quantize, model):
    weights = model / "model.safetensors"
    before = weights.stat()
    quantize(stop=1)

    result, solved = quantize("--seed", 1, stop=1)
    assert solved == [0]
    assert "unfinished run with other inputs" in result.err
    quantize(spec="int8", stop=1, failure=InputError("Bad."))
    os.utime(weights, (1e9, 1e9))
    assert quantize(stop=1)[1] == [0]

    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    result, solved = quantize()
    assert (result.code, solved) == (0, [1])
    assert list(Path().iterdir()) == [Path("out")]


@pytest.mark.slow
def test_force_deletes_only_the_blocks_of_other_inputs(quantize):
    quantize(stop=1)
    quantize("--seed", 1, stop=1)
    assert quantize("--seed", 1, "--force", stop=1)[1] == []
    assert quantize()[1] == [0, 1]


@pytest.mark.slow
def test_what_appears_at_the_output_is_kept_with_the_output_and_the_blocks(qtool, quantize, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(staging, "flush_to_disk", lambda draft: Path("out").write_text("mine"))
        result, _ = quantize()
    result.refused(2, "during the run", "blocks are kept in")
    finished = Path(re.search(r"kept as (\S+)\. ", result.err)[1])
    assert Path("out").read_text() == "mine"

    Path("out").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "finish", lambda writer: 1 / 0)
        assert quantize()[0].code == 1
    kept = {file.name: file.read_bytes() for file in finished.iterdir()}
    assert quantize()[1] == []
    assert kept == {file.name: file.read_bytes() for file in Path("out").iterdir()}


@pytest.mark.parametrize("force", [False, True])
def test_a_file_that_appears_is_not_the_one_that_force_was_for(tmp_path, force):
    output = tmp_path / "model.gguf"
    with pytest.raises(InputError) as failure, staged(output, folder=False, force=force) as draft:
        draft.write_text("ours")
        output.write_text("theirs")
    [kept] = tmp_path.glob(".model.gguf.partial/*/model.gguf")
    assert (output.read_text(), kept.read_text()) == ("theirs", "ours")
    assert str(kept) in failure.value.__notes__[0]


@pytest.mark.slow
def test_blocks_that_were_solved_for_one_format_are_not_used_for_another(qtool, model):
    spec = {"linear:fp8": {"activations": "static", "calibration_limit": 8, "calibration_seq_length": 64}}
    arguments = ["export", model, "--quant", spec, "--for", "vllm", "-o", "out"]
    qtool(*arguments, "--max-kl", 1e-9).refused(4, "blocks are kept in")
    assert qtool(*arguments, "--format", "modelopt").code == 0
