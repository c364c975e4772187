"""Sampled tokens to text, a piece at a time. No piece ever has to be taken back."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]


def split_before(text: str, markers: Sequence[str]) -> tuple[str, str | None]:
    """Return the text before the first marker, and that marker.

    With no marker in it, return the text less any ending that could still grow into one.
    """
    found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        at, marker = min(found)
        return text[:at], marker
    longest = max(map(len, markers), default=0)
    for at in range(max(0, len(text) - longest + 1), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return text[:at], None
    return text, None


class TextStream:
    """Decodes one reply, and ends it before the first stop string."""

    def __init__(self, decode: Decode, stop: Sequence[str]) -> None:
        self.stopped_by: str | None = None
        self._decode = decode
        self._stop = stop
        self._context: list[int] = []  # Some tokenisers drop a leading space without it.
        self._pending: list[int] = []
        self._held = ""

    def feed(self, token: int) -> str:
        self._pending.append(token)
        piece = self._decode_pending()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""  # The rest of a character's bytes are in tokens to come.
        self._context, self._pending = self._pending, []
        text = self._held + piece
        safe, self.stopped_by = split_before(text, self._stop)
        self._held = text[len(safe) :]
        return safe

    def finish(self) -> str:
        return "" if self.stopped_by else self._held + self._decode_pending()

    def _decode_pending(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
