"""The embedded model server, for a training script."""

import json
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException
from typing import Any, Self
from urllib.parse import urlsplit

from rollpool.local.launch import local_server
from rollpool_protocol.errors import PoolError, UsageError

_PATIENCE_S = 600


class LocalModel:
    """Serves a Hugging Face chat model, by name or folder, for as long as its `with` block lasts.

    with rp.LocalModel(name) as server:
        agent = rp.Agent(model=name, base_url=server.url)
    """

    def __init__(self, model: str) -> None:
        self._model = model
        self._key = secrets.token_hex(16)
        self._url: str | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._url is not None:
            raise UsageError("this model is being served already")
        self._url = self._stack.enter_context(local_server(self._model, self._key))
        return self

    def __exit__(self, *_: object) -> None:
        self._url = None
        self._stack.close()

    @property
    def url(self) -> str:
        """An agent's `base_url`."""
        if self._url is None:
            raise UsageError("start the server first: with rp.LocalModel(name) as server")
        return self._url

    def load_weights(self, weights: Mapping[str, Any], *, version: int) -> None:
        """Replace the tensors named, as in a `state_dict()`, and keep the rest.

        Every token sampled after this returns is of `version`. If they do not fit the model, it
        raises UsageError and nothing has changed.
        """
        if type(version) is not int or version < 0:
            raise UsageError(f"a version is a whole number from 0, not {version!r}")
        address = urlsplit(self.url).netloc
        body, headers = _serialise(weights), {"Authorization": f"Bearer {self._key}"}
        try:
            with closing(HTTPConnection(address, timeout=_PATIENCE_S)) as connection:
                connection.request("PUT", f"/weights/{version}", body, headers)
                response = connection.getresponse()
                answer = json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            raise PoolError(f"the model server did not take the weights: {error!r}") from None
        if response.status != 200:
            kind = UsageError if response.status == 400 else PoolError
            raise kind(f"cannot load these weights: {answer['error']['message']}")


def _serialise(weights: Mapping[str, Any]) -> bytes:
    import torch
    from safetensors.torch import save

    if not (
        isinstance(weights, Mapping)
        and weights
        and all(isinstance(tensor, torch.Tensor) for tensor in weights.values())
    ):
        raise UsageError("give weights as a mapping of names to tensors, such as a state_dict()")
    # Tied weights go once: the format refuses shared memory, and the server knows the ties.
    names = {(tensor.data_ptr(), tensor.shape): name for name, tensor in weights.items()}
    return save({name: weights[name].detach().cpu().contiguous() for name in names.values()})
