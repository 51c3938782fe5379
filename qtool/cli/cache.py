"""The commands on the Hub cache: `download`, `list`, `where` and `remove`."""

from qtool import hub
from qtool.api.sources import check_preview
from qtool.cli.console import console, table
from qtool.cli.options import HubModel, Revision, Token
from qtool.system.output import human_size

_SHORT_REVISION = 7  # git shows this many digits of a commit.


def download(model: HubModel, revision: Revision = None, token: Token = None) -> None:
    """Fetch a model into the Hub cache, and print its folder.

    Examples:
      qtool download smollm2-135m
      qtool download HuggingFaceTB/SmolLM2-135M-Instruct --revision main
    """
    _show(hub.download(model, revision, token, console.progress, check_preview))


def where(model: HubModel, revision: Revision = None) -> None:
    """Print a downloaded model's folder.

    Examples:
      qtool where smollm2-135m
      qtool where smollm2-135m --json
    """
    _show(hub.where(model, revision))


def remove(model: HubModel, revision: Revision = None) -> None:
    """Delete a model from the Hub cache.

    Examples:
      qtool remove smollm2-135m
      qtool remove smollm2-135m --revision main
    """
    freed = hub.remove(model, revision)
    console.result(
        {"model": model, "freed_bytes": freed}, f"Removed {model}, which freed {human_size(freed)}."
    )


def list_() -> None:
    """Show the downloaded models. With --json, the aliases too.

    Examples:
      qtool list
      qtool list --json
    """
    models = hub.cached()
    fields = {"models": [vars(model) | {"path": str(model.path)} for model in models], "aliases": hub.ALIASES}
    if not models:
        console.note("No model is downloaded. Try 'qtool download smollm2-135m'.")
        console.result(fields)
        return
    rows = [("MODEL", "REVISION", "SIZE", "ALIASES")]
    for model in models:
        size = human_size(model.size_bytes) if model.complete else "incomplete"
        rows.append((model.name, model.revision[:_SHORT_REVISION], size, ", ".join(model.aliases)))
    console.result(fields, table(rows))


def _show(source: hub.Source) -> None:
    console.result(
        {"model": source.name, "revision": source.revision, "path": str(source.path)}, str(source.path)
    )
