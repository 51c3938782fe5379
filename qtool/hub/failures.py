"""The Hub's and the disk's failures, as errors that give a cause and a remedy and never a token."""

import errno
from urllib.parse import urlsplit

from huggingface_hub import constants, errors

from qtool.errors import InputError, QtoolError, UnavailableError
from qtool.hub.cache import Repository, root

TOKEN_HELP = "with --hf-token, $HF_TOKEN or 'hf auth login'"


class UnreachableError(UnavailableError):
    """The Hub gave no usable answer, so a cached copy may stand in."""


def host() -> str:
    return urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2] or constants.ENDPOINT


def is_transient(error: Exception) -> bool:
    if not isinstance(error, errors.HfHubHTTPError):
        return True
    return error.response.status_code in (408, 429) or error.response.status_code >= 500


def explain(error: Exception, repo: Repository, revision: str, token: str) -> QtoolError:
    again = "the same command resumes the download"
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_reply(error, repo, revision, bool(token))
    if isinstance(error, OSError):
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return UnavailableError(f"The disk that holds {root()} is full. Make room; {again}.")
        return UnavailableError(
            f"Cannot write to the Hub cache {root()}: {error.strerror or error}. "
            "Check its permissions, or set HF_HOME to another folder."
        )
    cause = str(error).replace(token, "***") if token else str(error)
    return UnreachableError(
        f"Cannot reach {host()} for {repo.name}: {cause.rstrip('.') or type(error).__name__}. "
        f"Check the network, your proxy and HF_ENDPOINT; {again}."
    )


def _explain_reply(
    error: errors.HfHubHTTPError, repo: Repository, revision: str, has_token: bool
) -> QtoolError:
    status, name = error.response.status_code, repo.name
    section = constants.REPO_TYPES_URL_PREFIXES.get(repo.kind, "")
    page = f"{urlsplit(constants.ENDPOINT).scheme}://{host()}/{section}{name}"
    if status == 401 and has_token:
        return InputError(
            f"The Hub rejected the token: it is mistyped, expired or revoked. Give a new one {TOKEN_HELP}."
        )
    if isinstance(error, errors.GatedRepoError):
        if has_token:
            return InputError(
                f"{name} is gated, and the token's account has no access yet. Accept its terms at {page}, "
                "and check that the token may read gated repositories."
            )
        return InputError(f"{name} is gated. Accept its terms at {page}, then give a token {TOKEN_HELP}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision '{revision}'. Its branches and tags are listed at {page}.")
    if isinstance(error, errors.DisabledRepoError):
        return InputError(f"{name} has been disabled on the Hub. Use another one.")
    if status in (401, 403, 404):
        return InputError(
            f"{name} was not found on {host()}, or is private (HTTP {status}). "
            f"Check the spelling, or give a token that may read it {TOKEN_HELP}."
        )
    cause = "is limiting the rate of requests" if status == 429 else "failed"
    return UnreachableError(
        f"{host()} {cause} (HTTP {status}) while serving {name}. "
        "Try again later; the same command resumes the download."
    )
