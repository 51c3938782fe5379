"""Finding a model without downloading its weights, so that every check can come before them."""

from contextlib import suppress

from qtool import hub
from qtool.errors import InputError
from qtool.hub.files import ADAPTER_CONFIG, CONFIG, PICKLED, PICKLED_INDEX
from qtool.hub.preview import Preview, RemoteTensor
from qtool.system.progress import Progress, silent
from qtool.system.text import read_json

_HEADER_DTYPES = {"float16": "F16", "bfloat16": "BF16"}


def find_source(
    model: str | None,
    revision: str | None = None,
    token: str | None = None,
    progress: Progress = silent,
    *,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> hub.Source:
    """Return a local or cached model, or else a preview of one on the Hub.

    A preview opens as the model does, for checks and plans. Before any weight is used, pass it to
    `hub.complete` and open the result. Keep the preview while it is open: its folder goes with it.
    """
    source = hub.resolve(model, revision, token, progress, weights=False, dry_run=dry_run)
    if not isinstance(source, Preview):
        return source
    if _is_adapter(source) and not dry_run:  # Its base model, which is the large part, is previewed next.
        check_preview(source)
        return hub.complete(source, token, progress)
    if _describe_pickles(source, trust_remote_code=trust_remote_code):
        return source
    if dry_run:
        raise InputError(
            f"{source.name} has only pickled weights, and its config does not say what they hold. "
            f"A dry run downloads no weights, so run 'qtool download {source.name}' first."
        )
    return hub.complete(source, token, progress)


def check_preview(preview: Preview) -> None:
    """Refuse a model that no command could open. A model's own code is not run, so it is not checked."""
    from qtool.checkpoint.adapter import Adapter
    from qtool.checkpoint.adapter.settings import AdapterSettings
    from qtool.models.families import OwnCodeError
    from qtool.models.opening import open_for_running

    with suppress(OwnCodeError):
        has_headers = _describe_pickles(preview)
        if _is_adapter(preview) and has_headers:
            Adapter(preview.path)
        elif _is_adapter(preview):
            AdapterSettings(preview.path)
        elif has_headers:
            open_for_running(preview.path)


def _is_adapter(preview: Preview) -> bool:
    return (preview.path / ADAPTER_CONFIG).is_file()


def _describe_pickles(preview: Preview, *, trust_remote_code: bool = False) -> bool:
    """Pickles have no header, so take their tensors to be those that the config calls for.

    Returns whether every file's tensors are now known. The real ones are checked after the download.
    """
    from qtool.models.config_reader import UnsupportedSettingError
    from qtool.models.families import is_native, read_config
    from qtool.models.opening import check_buildable
    from qtool.models.structure import tensor_shapes

    pickles = [file for file in preview.files.values() if file.tensors is None]
    if not pickles:
        return True
    if _is_adapter(preview):
        return False
    values = read_json(preview.path / CONFIG)
    if values.get("model_type") == "gemma3":  # The text model's tensors have several possible prefixes.
        return False
    if not is_native(values):  # Its pickles may have any of the names that transformers accepts.
        check_buildable(values, preview.path, trust_remote_code=trust_remote_code)
        return False
    try:
        config = read_config(values)
    except UnsupportedSettingError:
        return False
    if values.get("quantization_config") or values.get("compression_config"):
        return False
    dtype = _HEADER_DTYPES.get(str(values.get("dtype") or values.get("torch_dtype")), "F32")
    for name in [*preview.files, PICKLED_INDEX]:
        (preview.path / name).unlink(missing_ok=True)
    (preview.path / PICKLED).touch()
    pickles[0].tensors = {name: RemoteTensor(dtype, shape) for name, shape in tensor_shapes(config)}
    preview.files.clear()
    preview.files[PICKLED] = pickles[0]
    return True
