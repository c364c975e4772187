"""Attention keys and values: each sequence's own, and those kept for prompts to come."""

from collections import deque
from collections.abc import Iterator

import torch


class KVCache:
    """The keys and values of one sequence, which takes memory only as it grows."""

    def __init__(self, salt: str = "") -> None:
        self.salt = salt  # Caches are shared only between requests with the same salt.
        self.token_ids: list[int] = []  # The tokens that every layer has stored.
        self._layers: dict[int, torch.Tensor] = {}  # [key or value, head, position, channel]

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers.values())

    def write(self, layer: int, new: torch.Tensor) -> torch.Tensor:
        """Store a layer's entries for the next tokens, and return all of that layer's."""
        start, end = len(self), len(self) + new.shape[2]
        stored = self._layers.get(layer)
        if stored is None or stored.shape[2] < end:
            grown = new.new_empty(2, new.shape[1], end + max(64, end // 4), new.shape[3])
            if stored is not None:
                grown[:, :, :start] = stored[:, :, :start]
            stored = self._layers[layer] = grown
        stored[:, :, start:end] = new
        return stored[:, :, :end]

    def copy_prefix(self, source: "KVCache", length: int) -> None:
        """Fill this empty cache with the first `length` tokens of another."""
        for layer, stored in source._layers.items():
            self.write(layer, stored[:, :, :length])
        self.token_ids = source.token_ids[:length]


class RecentCaches:
    """Caches of the latest finished sequences, which an episode's next turn will extend."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._caches: deque[KVCache] = deque(maxlen=max_count)
        self._max_bytes = max_bytes

    def __iter__(self) -> Iterator[KVCache]:
        return iter(self._caches)

    def clear(self) -> None:
        self._caches.clear()

    def add(self, cache: KVCache) -> None:
        self._caches.append(cache)
        excess = sum(kept.nbytes for kept in self._caches) - self._max_bytes
        while excess > 0:
            excess -= self._caches.popleft().nbytes
