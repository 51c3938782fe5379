"""Which of a model's files an output passes on unread, such as a processor's config or the model's own code.

The choice is made by name alone, so that a download fetches just what an output carries. A model's folder is
often a trainer's working folder too, and outputs get published. So data, logs and keys are never passed on,
and a subfolder only if its name says that it belongs to the model.
"""

import re
from pathlib import PurePosixPath

from qtool.tokenizers.files import is_tokenizer_file

PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
UNUSED_TENSORS = "unused.safetensors"
"""An output keeps here, outside its index, the tensors for which the model has no place."""

_MOST_FILES_NAMED = 12
_LICENCES = ("LICENSE", "LICENCE", "NOTICE", "USE_POLICY")
# These describe the source's weights or how they were made, and would be untrue of an output's.
_ABOUT_THE_WEIGHTS = re.compile(
    r"readme\.md|qtool\..*|params\.json|.*\.index\.json|adapter_config\.json"
    r"|(hf_)?quant(ize|ization)?_config\.json|.*\.(chk|md5|sha256|sig)|(md5|sha256)sums.*"
)
_TRAINERS_OWN = re.compile(
    r"(trainer|training|optimizer|scheduler|rng_state|recipe_state|deepspeed|ds_config|wandb)([-_.].*)?"
    r"|(.*_)?(args|results)\.json|(.*[-_])?logs?([-_].*)?\.\w+"
    r"|events\.out\..*|latest|zero_to_fp32\.py|(train|finetune|run)([-_].*)?\.py"
)
# A data set in JSON or plain text has the same suffix as a config or a vocabulary.
_DATA = re.compile(
    r"(.*[-_.])?(train|val|valid|validation|dev|test|eval|data|dataset|corpus|calibration|predictions)"
    r"([-_.].*)?\.(json|txt)"
)
_SECRETS = re.compile(
    r".*(secret|credential|password|api[-_]?key|service[-_]?account).*"
    r"|(.*[-_])?(token|keys?)(\.\w+)?|id_(rsa|ed25519).*"
)
_SUFFIXES_LEFT_OUT = {
    "other weights": ".bin .pt .pth .ckpt .pkl .distcp .h5 .keras .msgpack .ot .npz .nemo .onnx .onnx_data",
    "compiled models": ".gguf .llamafile .so .pt2 .pte .tflite .task .litertlm .mlmodel .engine .pyc",
    "data": ".jsonl .csv .tsv .parquet .arrow .db .sqlite",
    "work": ".log .out .err .ipynb .html .sh .sbatch .slurm .bak .tmp .lock .incomplete",
    "keys": ".env .key .pem",
    "archives": ".zip .tar .gz .tgz .xz .zst .7z",
    "the README's illustrations": ".png .jpg .jpeg .gif .svg .webp .pdf .mp3 .mp4 .wav",
}
_LEFT_OUT = frozenset(" ".join(_SUFFIXES_LEFT_OUT.values()).split())
# Any other file of weights beside the model's is taken for a second copy of them.
_HEADS = re.compile(rf".*(mtp|draft|value_head|v_head|projector).*|{re.escape(UNUSED_TENSORS)}")
# transformers saves each further tokenizer or processor of a model in a subfolder that is named after it.
_SUBFOLDER = re.compile(r"(\w+_)?(tokenizer|processor|feature_extractor)")
_FOR_TOWERS = re.compile(r"process(or|ing)|feature_extract|projector|(audio|speech|vision|qformer)_tokenizer")


def is_licence(name: str) -> bool:
    return name.upper().startswith(_LICENCES) and _is_plain(name) and "/" not in name


def is_models_subfolder(name: str) -> bool:
    return _SUBFOLDER.fullmatch(name) is not None


def is_extra(name: str) -> bool:
    """Tell whether an output carries a copy of the file at this path within a model's folder."""
    if is_licence(name):
        return True
    if not _is_plain(name) or is_tokenizer_file(name):
        return False
    path = PurePosixPath(name.lower())
    is_nested = len(path.parts) > 1
    if is_nested and not is_models_subfolder(path.parts[0]):
        return False
    if path.suffix in _LEFT_OUT or _TRAINERS_OWN.fullmatch(path.name) or _SECRETS.fullmatch(path.name):
        return False
    if is_nested:
        return True
    # Loaders read no YAML. Trainers keep their settings in it, with local paths and at times a token.
    if path.suffix in (".yaml", ".yml") or _DATA.fullmatch(path.name):
        return False
    if path.suffix == ".safetensors":
        return _HEADS.fullmatch(path.name) is not None
    return not _ABOUT_THE_WEIGHTS.fullmatch(path.name)


def is_for_towers(name: str) -> bool:
    """Tell whether an extra file serves only a model's towers for images or sound."""
    return _FOR_TOWERS.search(name) is not None


def listed(names: list[str]) -> str:
    """Return the first few of these files' names, for a message."""
    first = ", ".join(names[:_MOST_FILES_NAMED])
    others = len(names) - _MOST_FILES_NAMED
    return f"{first} and {others} more" if others > 0 else first


def _is_plain(name: str) -> bool:
    """Tell whether a path is neither hidden nor able to leave its folder, on any system."""
    has_plain_parts = all(part and not part.startswith(".") for part in name.split("/"))
    return has_plain_parts and name.isprintable() and "\\" not in name and ":" not in name
