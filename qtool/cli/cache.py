"""download, list, where and remove."""

from qtool import hub
from qtool.api.sources import check_preview
from qtool.cli import options as o
from qtool.cli.console import console, table
from qtool.system.output import human_size


def _show(source: hub.Source) -> None:
    console.result(
        {"model": source.name, "revision": source.revision, "path": str(source.path)}, str(source.path)
    )


def download(model: o.RequiredModel, revision: o.Revision = None, token: o.Token = None) -> None:
    """Fetch a model into the Hub cache, and print its folder."""
    _show(hub.download(model, revision, token, console.progress, check_preview))


def where(model: o.RequiredModel, revision: o.Revision = None) -> None:
    """Print a downloaded model's folder."""
    _show(hub.where(model, revision))


def remove(model: o.RequiredModel, revision: o.Revision = None) -> None:
    """Delete a model from the Hub cache."""
    freed = hub.remove(model, revision)
    console.result(
        {"model": model, "freed_bytes": freed}, f"Removed {model}, which freed {human_size(freed)}."
    )


def list_() -> None:
    """Show the downloaded models. With --json, the aliases too."""
    models = hub.cached()
    rows = [
        (
            m.name,
            m.revision[:7],
            human_size(m.size_bytes) if m.complete else "incomplete",
            ", ".join(m.aliases),
        )
        for m in models
    ]
    if not models:
        console.note("No model is downloaded. Try 'qtool download smollm2-135m'.")
    fields = {"models": [vars(m) | {"path": str(m.path)} for m in models], "aliases": hub.ALIASES}
    console.result(fields, table([("MODEL", "REVISION", "SIZE", "ALIASES"), *rows]) if rows else None)
