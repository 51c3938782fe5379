"""A model's own MTP head, from a folder and from an artifact."""

import pytest
import torch

from qtool import api
from qtool.export.aoti.mtp_module import MtpModule
from qtool.export.builders import CpuBuilder
from qtool.formats import artifact
from qtool.models.mtp import MtpWeights
from qtool.models.native import NativeModel
from qtool.runtime.engine import Engine
from qtool.runtime.generation import Request
from qtool.runtime.loading import open_model
from qtool.runtime.runners.aoti import MtpCall
from qtool.runtime.runners.mtp import EagerMtpRunner
from qtool.runtime.sampling import Sampling
from qtool.runtime.speculation.acceptance import Acceptance
from tests.helpers import families, mtp, tiny
from tests.helpers.c_library import CError, Library
from tests.helpers.drafters import Oracle, fix_costs
from tests.helpers.scripted_runner import tokens

pytestmark = pytest.mark.slow

SPEC = {"linear:int8": {"groupsize": 32}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return mtp.write(tmp_path_factory.mktemp("mtp") / "tiny")


def head_of(path):
    opened = open_model(path)
    return opened.load_mtp(opened.load(128), quantized=False)


def generate(qtool, model, speculate, *more):
    options = ["--max-new-tokens", 40, "--seed", 1, "--num-samples", 2, "--speculate", speculate, "--json"]
    return qtool("generate", model, "--prompt", "The old man", *options, *more)


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_5_moe"])
def test_the_head_gives_the_logits_of_transformers_modules(tmp_path, name):
    folder = mtp.write(tmp_path / "tiny", name)
    mtp.check(head_of(folder), mtp.Judge(folder))


def test_it_runs_on_plain_torch_too(folder):
    head = EagerMtpRunner(tiny.runner(folder), MtpWeights(NativeModel(folder)), quantized=False)
    mtp.check(head, mtp.Judge(folder))


def test_a_quantized_model_rounds_its_head_and_hardly_moves_it(folder):
    head = EagerMtpRunner(
        tiny.runner(folder, own_kernels=True), MtpWeights(NativeModel(folder)), quantized=True
    )
    assert head.head.projection.packed.scales is not None
    mtp.check(head, mtp.Judge(folder), tolerance=0.15)


def test_a_head_that_predicts_well_has_its_guesses_accepted(tmp_path, monkeypatch):
    """The model's blocks add nothing here, so a head that passes the embedding on is always right."""

    def make_alike(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "embedding.weight")):
                tensor.zero_()
        tensors["mtp.fc.weight"] = torch.eye(*tensors["mtp.fc.weight"].shape)
        tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()

    fix_costs(monkeypatch)
    loaded = api.load(tiny.edit(mtp.write(tmp_path / "tiny"), make_alike))
    plain, drafted = (
        api.generate(loaded, "The old man", max_new_tokens=60, speculate=each).samples[0]
        for each in ("off", "mtp")
    )
    assert drafted.tokens == plain.tokens
    assert drafted.accepted_tokens == drafted.drafted_tokens > 40


def check_drafts_in_c(path, judge):
    """Each guess must be the likeliest token after those before it, also where the sequence has changed."""
    sequence = []
    with Library(path).model(use_mtp=1) as model:
        for kept, added in [(0, tiny.IDS[:1]), (1, tiny.IDS[1:9]), (9, [7]), (4, tiny.IDS[20:29]), (13, [])]:
            sequence = sequence[:kept] + added
            model.truncate(kept)
            if added:
                model.step(added)
            next_token = tiny.IDS[40 + kept]
            guesses = model.draft(next_token, 3)
            assert judge.logits([*sequence, next_token], guesses[:-1]).argmax(-1).tolist() == guesses
        with pytest.raises(CError, match="do not fit"):
            model.draft(5, 128 - len(sequence))


def test_an_artifact_holds_the_head_of_its_source(qtool, tmp_path, monkeypatch):
    fix_costs(monkeypatch)
    source = mtp.write(tmp_path / "tiny", "qwen3_5_moe")
    options = {"max_kl": None, "max_seq_length": 128}
    planned = api.export(source, SPEC, "tiny.so", dry_run=True, **options)
    written = api.export(source, SPEC, "tiny.so", **options)
    assert artifact.read(written.path).facts.mtp
    assert not any("mtp" in warning for warning in written.warnings)
    assert written.verification["distance_same_kernels"] == 0
    assert planned.estimated_bytes == pytest.approx(written.size_bytes, rel=0.1)

    quantized = api.quantize(source, SPEC, "quantized", max_kl=None).path
    in_python = head_of(quantized)

    class SameKernels:
        def logits(self, sequence, guesses):
            in_python.target.logits_after(sequence[:-1])
            rows = [in_python.logits_after(sequence)]
            rows += [in_python.extend(token, at) for at, token in enumerate(guesses, len(sequence) - 1)]
            return torch.stack(rows)

    mtp.check(head_of(written.path), SameKernels(), tolerance=0)
    check_drafts_in_c(written.path, SameKernels())
    plain = tokens(generate(qtool, "tiny.so", "off").json)
    # A random head's guesses are not worth checking, unless they seem better than they are.
    monkeypatch.setattr(Acceptance, "chance", lambda self, guess: 0.8)
    for model, *more in [["tiny.so"], [quantized], [source, "--quant", SPEC, "--max-kl", "none"]]:
        result = generate(qtool, model, "mtp", *more).json
        assert tokens(result) == plain
        assert result["speculation"]["drafter"] == "mtp" and result["speculation"]["drafted_tokens"] > 0

    # The artifact also takes back drafts of which only a part is right.
    opened = open_model(written.path)
    ids = opened.tokenizer.encode("The old man")
    drafter = Oracle(ids + plain[0])
    engine = Engine(opened.load(128), opened.tokenizer, drafter)
    completion = engine.complete(Request(ids, 40, Sampling(0.8, seed=1)))
    assert completion.tokens == plain[0]
    assert 10 < completion.accepted_tokens < completion.drafted_tokens


def test_an_artifacts_head_refuses_what_it_has_no_input_for(folder):
    head = head_of(folder)
    module = MtpModule(head.target.decoder, head.head)

    def call(count, position):
        return module(torch.tensor([tiny.IDS[:count]]), torch.arange(count) + position)

    call(8, 0)
    for count, position in [(4, MtpCall.FOLLOW), (1, MtpCall.KEEP_STREAMS + 8)]:
        with pytest.raises(ValueError, match="has not kept"):
            call(count, position)
    assert torch.equal(call(8, MtpCall.KEEP_STREAMS + 0), call(8, 0))
    call(8, MtpCall.KEEP_STREAMS + 0)
    call(4, MtpCall.FOLLOW + 0)
    for count, position, message in [
        (5, MtpCall.FOLLOW + 4, "has not kept"),
        (1, MtpCall.FOLLOW + 5, "go on from"),
        (1, MtpCall.EXTEND + 3, "next position"),
        (1, 4 << 33, "outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(count, position)


def test_a_damaged_head_is_named_and_does_not_stop_an_export(qtool, tmp_path, caplog):
    folder = tiny.edit(
        mtp.write(tmp_path / "tiny"), lambda tensors: tensors["mtp.norm.weight"].fill_(torch.nan)
    )
    model = NativeModel(folder)
    builder = CpuBuilder(model, "so", capacity=64, device=torch.device("cpu"), mtp=MtpWeights(model))
    builder.load(will_verify=False)
    assert "mtp" not in builder.facts and not isinstance(builder.module, MtpModule)
    assert "left out, since mtp.norm.weight" in caplog.text
    generate(qtool, folder, "mtp").refused(2, "mtp.norm.weight", "NaN", "--speculate lookup")


def test_a_model_without_a_whole_head_is_refused(qtool, model, tmp_path):
    generate(qtool, model, "mtp").refused(2, "only Qwen3.5's", "--speculate lookup")
    partial = families.write(tmp_path / "partial", "qwen3_5_text")
    generate(qtool, partial, "mtp").refused(2, "lacks mtp.pre_fc_norm_embedding.weight")
    tiny.edit(partial, lambda tensors: [tensors.pop(name) for name in list(tensors) if "mtp." in name])
    generate(qtool, partial, "mtp").refused(2, "has no MTP head")
