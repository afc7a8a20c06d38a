"""A file of weights that is still on the hub, so that its header can be checked before it is downloaded."""

from pathlib import Path

import numpy as np
from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from numpy.typing import NDArray

from tokenloom.models.hub.names import HubName
from tokenloom.models.weight_file import WeightFile

_TIMEOUT_SECONDS = 30
_PARTIAL_CONTENT = 206


class RemoteFile(WeightFile):
    """Each read is a request for a range. It raises ConnectionError if the server does not give that."""

    def __init__(self, model: HubName, name: str, size: int) -> None:
        self.path = Path(model.repository, name)
        self.size = size
        self._url = hf_hub_url(model.repository, name, revision=model.revision)

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        self.check_reaches(offset + size)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        request = get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        )
        with request as response:
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            # Any other answer may be the whole file.
            data = response.read() if response.status_code == _PARTIAL_CONTENT else b""
        if len(data) != size:
            raise ConnectionError(f"the answer to a request for a range was {response.status_code}")
        return np.frombuffer(bytearray(data), np.uint8)
