"""auto-round, by its default recipe but for the group size."""

import peer
import torch
from auto_round import AutoRound


def without_mask(_: torch.nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """auto-round masks the last token of a caller's data, though not of its own data sets.

    That token is outside its loss, so the mask changes nothing but to rule out the causal attention kernel.
    """
    return args, kwargs | {"attention_mask": None}


def main() -> None:
    parser = peer.parser()
    parser.add_argument("--iters", type=int, default=200)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--eager", action="store_true")
    arguments = parser.parse_args()
    model, tokenizer, tokens = peer.load(arguments)
    dtype = model.dtype
    model.register_forward_pre_hook(without_mask, with_kwargs=True)
    tuner = AutoRound(
        model,
        tokenizer,
        scheme=f"W{arguments.bits}A16",
        group_size=peer.GROUP_SIZE,
        dataset=list(tokens.split(1)),
        nsamples=len(tokens),
        seqlen=tokens.shape[1],
        iters=arguments.iters,
        amp=dtype != torch.float32,
        device_map="cpu",
        enable_torch_compile=False if arguments.eager else None,
    )
    # It writes compressed-tensors only at 4 and 8 bits.
    layout = "llm_compressor" if arguments.bits == 4 else "auto_round"
    tuner.quantize_and_save(str(arguments.output), format=layout)
    folder = next(arguments.output.rglob("config.json")).parent
    mode = "compiled" if tuner.enable_torch_compile else "eager"
    settings = f"W{arguments.bits}A16, {arguments.iters} iterations, {mode}"
    peer.report("auto-round", settings, dtype, tokens, folder)


if __name__ == "__main__":
    main()
