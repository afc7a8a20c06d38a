"""One line for each way in which the hub can fail."""

import contextlib
from collections.abc import Iterator

from huggingface_hub import errors, list_repo_refs

from tokenloom.errors import NotFoundError, SetupError, first_line
from tokenloom.models.hub.names import HubName


class NotOnHubError(NotFoundError):
    """The hub does not have it, or could not be asked."""


class HubUnreachableError(NotOnHubError):
    """It could not be asked."""


@contextlib.contextmanager
def hub_errors(shown: str, model: HubName) -> Iterator[None]:
    """`shown` is the name as the user gave it."""
    try:
        yield
    except SetupError:
        raise
    except errors.GatedRepoError:
        page = f"https://huggingface.co/{model.repository}"
        raise SetupError(
            f"{shown} is gated: accept its terms at {page}, and set HF_TOKEN to a token of that account"
        ) from None
    except errors.RepositoryNotFoundError:
        raise NotOnHubError(f"{shown}: no such folder or hub model (set HF_TOKEN if it is private)") from None
    except errors.RevisionNotFoundError:
        raise NotOnHubError(
            f"{model.repository} has no branch, tag or commit {model.revision}{other_branches(model)}"
        ) from None
    except errors.OfflineModeIsEnabled:
        raise HubUnreachableError(
            f"{shown}: no such folder, nor all of it in the cache, and HF_HUB_OFFLINE is set"
        ) from None
    except Exception as error:  # the hub's client lets through whatever its HTTP library raises
        cause = first_line(error, 200).rstrip(".").removesuffix(": None") or type(error).__name__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        kind = NotOnHubError if status in (403, 404) else HubUnreachableError  # those are a mirror's refusals
        raise kind(f"{shown}: no such folder, and it could not be downloaded: {cause}") from None


def other_branches(model: HubName) -> str:
    """The end of an error's sentence. ExLlama's repositories have a branch for each size, and nothing in main."""
    try:
        names = [branch.name for branch in list_repo_refs(model.repository).branches]
    except Exception:  # it is only a hint
        return ""
    others = ", ".join(name for name in sorted(names) if name != (model.revision or "main"))
    return f"; --revision picks one of its branches: {others[:300]}" if others else ""
