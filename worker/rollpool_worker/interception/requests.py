"""From a request's bytes to a node in the rollout's tree.

Agents send their whole conversation with every call. Only the part that is new gets decoded: the
rest is recognised by a hash, so the work in Python stays the same as an episode grows.
"""

import zlib
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from rollpool_episode import jsontext
from rollpool_episode.settings import too_deep
from rollpool_protocol.events import ROOT
from rollpool_worker.dialects.form import Json, Malformed, Notes, estimate_tokens
from rollpool_worker.dialects.served import Dialect, Fields, Options, take
from rollpool_worker.interception.matching import Matcher
from rollpool_worker.rollout.play import Play

_REPAIRED = "the request was not strict JSON; bad characters were replaced"
_KEPT_OPTIONS = 8  # Sub-agents have tools of their own.
_split = msgspec.json.Decoder(Fields).decode
_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Request(NamedTuple):
    prompt: int
    options: Options
    helper: bool
    stream: bool
    notes: tuple[str, ...]


class RequestReader:
    def __init__(self, play: Play) -> None:
        self._play = play
        self._matcher = Matcher(play.recorder, play.job.agent.replay == "strict")
        self._prefixes: dict[int, int] = {}
        self._options: dict[int, Options] = {}

    def read(self, dialect: Dialect, data: bytes, helper: bool) -> Request:
        notes: Notes = []
        fields = _fields(data, notes)
        stream = take(fields, "stream") == b"true"
        pieces = dialect.take_conversation(fields)
        dialect.options = options = self._read_options(dialect, fields)
        prompt = self._thread(dialect, pieces, helper, notes)
        return Request(prompt, options, helper, stream, (*options.notes, *notes))

    def _thread(self, dialect: Dialect, pieces: list[bytes], helper: bool, notes: Notes) -> int:
        prefixes, history = self._prefixes, self._play.recorder.history
        keys = list(accumulate(map(hash, pieces), _chain, initial=hash(dialect.api)))
        known = next((n for n in range(len(pieces), 0, -1) if keys[n] in prefixes), 0)
        node = prefixes[keys[known]] if known else ROOT
        new = [self._decode(piece, notes) for piece in pieces[known:]]
        for count, messages in list(dialect.read(new, notes)):  # A bad request records nothing.
            for message in messages:
                node = self._matcher.node(node, message, helper)
            known += count
            prefixes[keys[known]] = node
        if node == ROOT:
            raise Malformed("the request holds no message")
        if history.tip == ROOT and not helper:
            history.tip = node
        return node

    def _read_options(self, dialect: Dialect, fields: Fields) -> Options:
        fields.pop("model", None)
        for name in dialect.bookkeeping:
            fields.pop(name, None)
        data = jsontext.encode(fields)
        if (options := self._options.get(key := hash((dialect.api, data)))) is None:
            notes: Notes = []
            given: Json = {n: v for n, v in self._decode(data, notes).items() if v is not None}
            options = dialect.read_options(given, self._play.job.agent.api)
            options.notes += notes
            options.checksum = zlib.crc32(_sorted_json(options.chat))
            if "tools" in options.chat:
                options.chat["tools"] = msgspec.Raw(jsontext.encode(options.chat["tools"]))
            if len(self._options) >= _KEPT_OPTIONS:
                del self._options[next(iter(self._options))]
            self._options[key] = options
        return options

    def _decode(self, data: bytes, notes: Notes) -> Any:
        value, limits = _decode_loosely(data, notes), self._play.job.limits
        deep = limits.nesting
        if jsontext.may_nest_beyond(data, deep) and jsontext.nested_beyond(value, deep):
            raise Malformed(too_deep("the request", limits))
        return value


def count_tokens(dialect: Dialect, data: bytes) -> int:
    fields = _fields(data, [])
    pieces = [*dialect.take_conversation(fields), take(fields, "tools") or b""]
    return sum(map(estimate_tokens, pieces))


def _chain(prefix: int, piece: int) -> int:
    return hash((prefix, piece))


def _fields(data: bytes, notes: Notes) -> Fields:
    try:
        return _split(data)
    except (ValueError, RecursionError):
        body = _decode_loosely(data, notes)
    if not isinstance(body, dict):
        raise Malformed("the request must be a JSON object")
    try:
        return _split(jsontext.encode(body))
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the request cannot be read: {error}") from None


def _decode_loosely(data: bytes, notes: Notes) -> Any:
    try:
        value, repaired = jsontext.decode_loosely(data)
    except ValueError as error:
        raise Malformed(f"the request is not JSON: {error}") from None
    if repaired:
        notes.append(_REPAIRED)
    return value
