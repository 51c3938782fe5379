"""Short names for well-known models on the Hub."""

# Each alias has an instruct model and, where one is published, a base model under ALIAS-base.
_FAMILIES: dict[str, tuple[str, str | None]] = {
    "llama2": ("meta-llama/Llama-2-7b-chat-hf", "meta-llama/Llama-2-7b-hf"),
    "llama2-13b": ("meta-llama/Llama-2-13b-chat-hf", "meta-llama/Llama-2-13b-hf"),
    "llama2-70b": ("meta-llama/Llama-2-70b-chat-hf", "meta-llama/Llama-2-70b-hf"),
    "llama3": ("meta-llama/Meta-Llama-3-8B-Instruct", "meta-llama/Meta-Llama-3-8B"),
    "llama3-70b": ("meta-llama/Meta-Llama-3-70B-Instruct", "meta-llama/Meta-Llama-3-70B"),
    "llama3.1": ("meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B"),
    "llama3.1-70b": ("meta-llama/Llama-3.1-70B-Instruct", "meta-llama/Llama-3.1-70B"),
    "llama3.2-1b": ("meta-llama/Llama-3.2-1B-Instruct", "meta-llama/Llama-3.2-1B"),
    "llama3.2-3b": ("meta-llama/Llama-3.2-3B-Instruct", "meta-llama/Llama-3.2-3B"),
    "llama3.3-70b": ("meta-llama/Llama-3.3-70B-Instruct", None),
    "mistral": ("mistralai/Mistral-7B-Instruct-v0.2", "mistralai/Mistral-7B-v0.1"),
    "mistral-v0.3": ("mistralai/Mistral-7B-Instruct-v0.3", "mistralai/Mistral-7B-v0.3"),
    **{
        f"qwen2.5-{size.lower()}": (f"Qwen/Qwen2.5-{size}-Instruct", f"Qwen/Qwen2.5-{size}")
        for size in ("0.5B", "1.5B", "3B", "7B", "14B", "32B", "72B")
    },
    **{
        f"qwen3-{size.lower()}": (f"Qwen/Qwen3-{size}", f"Qwen/Qwen3-{size}-Base")
        for size in ("0.6B", "1.7B", "4B", "8B", "14B")
    },
    "qwen3-32b": ("Qwen/Qwen3-32B", None),
    **{
        f"smollm2-{size.lower()}": (f"HuggingFaceTB/SmolLM2-{size}-Instruct", f"HuggingFaceTB/SmolLM2-{size}")
        for size in ("135M", "360M", "1.7B")
    },
}

ALIASES: dict[str, str] = {alias: instruct for alias, (instruct, _) in _FAMILIES.items()}
ALIASES |= {f"{alias}-base": base for alias, (_, base) in _FAMILIES.items() if base}
# These are torchchat's other names, with the meanings that it gives them.
ALIASES |= {
    "codellama": "meta-llama/CodeLlama-7b-Python-hf",
    "codellama-7b": "meta-llama/CodeLlama-7b-Python-hf",
    "codellama-34b": "meta-llama/CodeLlama-34b-Python-hf",
    "deepseek-r1:8b": "deepseek-ai/DeepSeek-R1-Distill-Llama-8B",
    "granite-code": "ibm-granite/granite-3b-code-instruct-128k",
    "granite-code-3b": "ibm-granite/granite-3b-code-instruct-128k",
    "granite-code-8b": "ibm-granite/granite-8b-code-instruct-128k",
    "granite3": "ibm-granite/granite-3.0-2b-instruct",
    "granite3-2b": "ibm-granite/granite-3.0-2b-instruct",
    "granite3-8b": "ibm-granite/granite-3.0-8b-instruct",
    "granite3.1": "ibm-granite/granite-3.1-2b-instruct",
    "granite3.1-2b": "ibm-granite/granite-3.1-2b-instruct",
    "granite3.1-8b": "ibm-granite/granite-3.1-8b-instruct",
    "llama2-7b": ALIASES["llama2-base"],
    "llama2-chat": ALIASES["llama2"],
    "llama2-7b-chat": ALIASES["llama2"],
    "llama2-13b-chat": ALIASES["llama2-13b"],
    "llama2-70b-chat": ALIASES["llama2-70b"],
    "llama3-chat": ALIASES["llama3"],
    "llama3-instruct": ALIASES["llama3"],
    "llama3-1b-guard": "meta-llama/Llama-Guard-3-1B",
    "llama3.1-tune": ALIASES["llama3.1"],
    "llama3.1-chat-tune": ALIASES["llama3.1"],
    "llama3.1-instruct-tune": ALIASES["llama3.1"],
    "llama3.1-70b-tune": ALIASES["llama3.1-70b"],
    "llama3.2-1b-guard": "meta-llama/Llama-Guard-3-1B",
    "llama3.1-chat": ALIASES["llama3.1"],
    "llama3.1-instruct": ALIASES["llama3.1"],
    "llama3.2-1b-chat": ALIASES["llama3.2-1b"],
    "llama3.2-1b-instruct": ALIASES["llama3.2-1b"],
    "llama3.2-3b-chat": ALIASES["llama3.2-3b"],
    "llama3.2-3b-instruct": ALIASES["llama3.2-3b"],
    "llama3.2-11b": "meta-llama/Llama-3.2-11B-Vision-Instruct",
    "llama-3.2-11b-vision": "meta-llama/Llama-3.2-11B-Vision-Instruct",
    "llama-3.2-mm": "meta-llama/Llama-3.2-11B-Vision-Instruct",
    "llama3.2-11b-base": "meta-llama/Llama-3.2-11B-Vision",
    "llama-3.2-11b-vision-base": "meta-llama/Llama-3.2-11B-Vision",
    "mistral-7b": ALIASES["mistral"],
    "mistral-7b-instruct": ALIASES["mistral"],
    "mistral-7b-v01-base": ALIASES["mistral-base"],
    "mistral-7b-v01-instruct": "mistralai/Mistral-7B-Instruct-v0.1",
    "open-llama": "openlm-research/open_llama_7b",
    "open-llama-7b": "openlm-research/open_llama_7b",
}

# torchchat also takes its table's keys. These ones are not the ids of the repositories that it fetches.
TORCHCHAT_IDS = {
    "meta-llama/meta-llama-3.1-8b-instruct-tune": ALIASES["llama3.1"],
    "meta-llama/meta-llama-3.1-70b-instruct-tune": ALIASES["llama3.1-70b"],
    "meta-llama/meta-llama-3.2-1b": ALIASES["llama3.2-1b-base"],
    "meta-llama/meta-llama-3.2-1b-instruct": ALIASES["llama3.2-1b"],
    "meta-llama/meta-llama-3.2-3b": ALIASES["llama3.2-3b-base"],
    "meta-llama/meta-llama-3.2-3b-instruct": ALIASES["llama3.2-3b"],
}
# qtool cannot use the models that torchchat calls by these names.
TORCHCHAT_STORIES = ("stories15m", "stories42m", "stories110m")
