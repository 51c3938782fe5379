"""Turning the Hub's and the disk's failures into errors that give a cause and a remedy, and never a token."""

import errno
from http import HTTPStatus
from urllib.parse import urlsplit

from huggingface_hub import constants, errors

from qtool.errors import InputError, QtoolError, UnavailableError, first_line, option
from qtool.hub.cache import Repository, root

_RESUMES = "the same command resumes the download"


class UnreachableError(UnavailableError):
    """The Hub gave no usable answer, so a cached copy may stand in."""


def ways_to_give_token() -> str:
    return f"with {option('token')}, $HF_TOKEN or 'hf auth login'"


def host() -> str:
    """Return the Hub's host, without the user name and password that HF_ENDPOINT may hold."""
    return urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2] or constants.ENDPOINT


def explain(error: BaseException, repo: Repository, *, revision: str, token: str) -> QtoolError:
    """Return qtool's error for one that huggingface_hub, its HTTP client or the disk raised."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # huggingface_hub looked in the cache only because the request had failed.
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_reply(error, repo, revision=revision, has_token=bool(token))
    # An OSError without a number comes from huggingface_hub itself, as when a file arrives too short.
    if isinstance(error, OSError) and error.errno is not None:
        return _explain_disk(error)
    return lost_connection(error, repo, token)


def lost_connection(error: BaseException, repo: Repository, token: str) -> UnreachableError:
    cause = first_line(error)
    if token:
        cause = cause.replace(token, "***")
    return UnreachableError(
        f"Cannot reach {host()} for {repo.name}: {cause}. "
        f"Check the network, your proxy and HF_ENDPOINT; {_RESUMES}."
    )


def _explain_disk(error: OSError) -> UnavailableError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return UnavailableError(f"The disk that holds {root()} is full. Make room; {_RESUMES}.")
    return UnavailableError(
        f"Cannot write to the Hub cache {root()}: {error.strerror or error}. "
        "Check its permissions, or set HF_HOME to another folder."
    )


def _explain_reply(
    error: errors.HfHubHTTPError, repo: Repository, *, revision: str, has_token: bool
) -> QtoolError:
    status = error.response.status_code
    name = repo.name
    section = constants.REPO_TYPES_URL_PREFIXES.get(repo.kind, "")
    page = f"{urlsplit(constants.ENDPOINT).scheme}://{host()}/{section}{name}"
    if status == HTTPStatus.UNAUTHORIZED and has_token:
        return InputError(
            "The Hub rejected the token: it is mistyped, expired or revoked. "
            f"Give a new one {ways_to_give_token()}."
        )
    if isinstance(error, errors.GatedRepoError) and has_token:
        return InputError(
            f"{name} is gated, and the token's account has no access yet. Accept its terms at {page}, "
            "and check that the token may read gated repositories."
        )
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{name} is gated. Accept its terms at {page}, then give a token {ways_to_give_token()}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision '{revision}'. Its branches and tags are listed at {page}.")
    if isinstance(error, errors.DisabledRepoError):
        return InputError(f"{name} has been disabled on the Hub. Use another one.")
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return InputError(
            f"{name} was not found on {host()}, or is private (HTTP {status}). "
            f"Check the spelling, or give a token that may read it {ways_to_give_token()}."
        )
    cause = "is limiting the rate of requests" if status == HTTPStatus.TOO_MANY_REQUESTS else "failed"
    return UnreachableError(
        f"{host()} {cause} (HTTP {status}) while serving {name}. Try again later; {_RESUMES}."
    )
