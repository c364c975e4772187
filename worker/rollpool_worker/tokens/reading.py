"""The token data in a reply, wherever vLLM, SGLang or llama.cpp puts it, checked."""

import base64
import io
import math
import re
from dataclasses import dataclass, field
from typing import Any

from rollpool_episode import tokenlog
from rollpool_episode.tokenlog import ID_BYTES, UNKNOWN
from rollpool_protocol.events import Experts, Flaw, LogprobKind
from rollpool_worker.dialects.form import Json

_PLACEHOLDER = -9999.0  # What vLLM writes for minus infinity.
_ROUNDING = 1e-3  # How far above zero a logprob may come out in half precision.
_NUMBERED = re.compile(r"(?:v|version|step)?[-_]?([0-9]{1,18})")
_SPELT_ID = re.compile(r"token_id:([0-9]{1,10})")


@dataclass(slots=True)
class Exact:
    """A reply's tokens, packed as in `Sampled`, with the whole prompt."""

    prompt: bytes = b""
    ids: bytes = b""
    logprobs: bytes = b""
    logprobs_taken: LogprobKind | None = None
    versions: list[tuple[int, int]] = field(default_factory=list)
    experts: Experts | None = None
    temperature: float | None = None
    framing: int = 0
    flaw: Flaw | None = None
    problem: str = ""

    @property
    def count(self) -> int:
        return len(self.ids) // ID_BYTES

    def spoil(self, flaw: Flaw, problem: str) -> None:
        if self.flaw is None:
            self.flaw, self.problem = flaw, problem


def read_tokens(
    completion: Json, sent: bytes | None, version: int | None, wants_experts: bool
) -> Exact:
    """`sent` is the prompt, if it went as ids. `version` stands where the server names none."""
    choice, exact = completion["choices"][0], Exact()
    meta = _object(choice, "meta_info") or _object(completion, "metadata")
    extras = _object(completion, "sglext")
    named, values = _logprob_entries(choice, meta)

    prompt = _first(choice.get("prompt_token_ids"), completion.get("prompt_token_ids"))
    prompt = _ids(_first(prompt, extras.get("input_ids")), exact)
    if sent is not None and prompt not in (b"", sent):
        exact.spoil("inconsistent_ids", "the server changed the prompt's ids")
    exact.prompt = prompt or sent or b""
    ids = _first(choice.get("token_ids"), choice.get("response_token_ids"))
    ids = _first(ids, extras.get("output_ids"), named)
    exact.ids = _ids(ids, exact)
    if not exact.prompt:
        exact.spoil("missing_ids", "the server gave no prompt ids (set the tokenizer to send ids)")
    if not exact.ids:
        exact.spoil("missing_ids", "the server gave no ids of sampled tokens")
    if named is not None and named != ids:
        exact.spoil("inconsistent_ids", "the logprobs are of other tokens than those sampled")
    _check_usage(_object(completion, "usage"), exact)
    _read_logprobs(values, exact)

    is_sglang = "response_token_ids" in choice or "weight_version" in meta or bool(extras)
    tempered = is_sglang or completion.get("logprobs_mode") == "processed_logprobs"
    exact.logprobs_taken = "after_temperature" if tempered else "before_temperature"
    if wants_experts:
        places = (choice, meta, extras)
        _read_experts(_first(*[place.get("routed_experts") for place in places]), exact)
    spans = choice.get("weight_versions") or meta.get("weight_versions")
    if not spans and version is not None:
        # This names the last token's weights only, so it stands only if no update came between.
        version = _first(_number(meta.get("weight_version")), version)
    _read_versions(spans, version, exact)
    return exact


def _logprob_entries(choice: Json, meta: Json) -> tuple[list[Any] | None, list[Any] | None]:
    """The ids that the entries name, if all do, and their values."""
    given = _object(choice, "logprobs")
    named: list[Any] = []
    try:
        if entries := meta.get("output_token_logprobs"):
            named, values = [entry[1] for entry in entries], [entry[0] for entry in entries]
        elif entries := given.get("content"):
            values = [entry.get("logprob") for entry in entries]
            if _entry_id(entries[0]) is not None:
                named = [_entry_id(entry) for entry in entries]
        else:
            values = list(given["token_logprobs"])
    except (TypeError, LookupError, AttributeError):
        return None, None
    return named if named and None not in named else None, values


def _entry_id(entry: Json) -> object:
    spelt = _SPELT_ID.fullmatch(str(entry.get("token")))
    return _first(entry.get("token_id"), entry.get("id"), spelt and int(spelt[1]))


def _ids(given: Any, exact: Exact) -> bytes:
    if given is None:
        return b""
    try:
        if isinstance(given, list) and min(given, default=0) >= 0:
            return tokenlog.pack("i", given)
    except (TypeError, OverflowError):
        pass
    exact.spoil("inconsistent_ids", "the server gave something else than token ids")
    return b""


def _check_usage(usage: Json, exact: Exact) -> None:
    for name, ids in (("prompt_tokens", exact.prompt), ("completion_tokens", exact.ids)):
        counted, given = usage.get(name), len(ids) // ID_BYTES
        if type(counted) is int and counted and counted != given:
            exact.spoil("inconsistent_ids", f"the server counts {counted} {name}, and gave {given}")


def _read_logprobs(values: list[Any] | None, exact: Exact) -> None:
    if values is None:
        exact.spoil("bad_logprobs", "the server gave no logprobs")
        return
    if len(values) != exact.count:
        exact.spoil("bad_logprobs", f"the server gave {len(values)} logprobs for {exact.count} ids")
    for place, value in enumerate(values):
        if type(value) not in (float, int) or not _PLACEHOLDER < value <= _ROUNDING:
            shown = value if type(value) is float else "no number"
            exact.spoil("bad_logprobs", f"the logprob of sampled token {place} is {shown}")
            values[place] = math.nan
    exact.logprobs = tokenlog.pack("d", values)


def _read_versions(spans: Any, fallback: int | None, exact: Exact) -> None:
    labelled = _labels(spans, exact.count) if spans else [(None, exact.count)]
    # Two labels show a change of weights, which the pool's own version cannot place.
    if fallback is None or len({str(label) for label, _ in labelled}) > 1:
        fallback = UNKNOWN
    exact.versions = [(_first(_number(label), fallback), count) for label, count in labelled]
    if not labelled:
        exact.versions = [(UNKNOWN, exact.count)]
        exact.spoil("unknown_version", "the server's weight_versions do not cover the reply")
    elif any(version == UNKNOWN for version, _ in exact.versions):
        exact.spoil("unknown_version", "neither the server nor the pool knows the policy version")


def _labels(spans: Any, total: int) -> list[tuple[object, int]]:
    """Each label with its count of tokens. Empty unless the spans cover each token once."""
    found: list[tuple[object, int]] = []
    reached = 0
    for span in spans if isinstance(spans, list) else ():
        end = span.get("end") if isinstance(span, dict) else None
        if type(end) is not int or span.get("start") != reached or end < reached:
            return []
        if end > reached:
            found.append((span.get("version"), end - reached))
        reached = end
    return found if reached == total else []


def _number(label: object) -> int | None:
    return int(found[1]) if (found := _NUMBERED.fullmatch(str(label))) else None


def _read_experts(encoded: Any, exact: Exact) -> None:
    import numpy as np

    rows = (len(exact.prompt) + len(exact.ids)) // ID_BYTES - 1
    if not encoded:
        exact.spoil("bad_experts", "the server gave no routed experts")
        return
    try:
        data = base64.b64decode(encoded)
        if data.startswith(b"\x93NUMPY"):
            routed = np.load(io.BytesIO(data), allow_pickle=False)
        else:  # SGLang sends no shape, so layers and choices stay one axis.
            routed = np.frombuffer(data, "<i4").reshape(rows, -1)
        narrow = routed.astype("<i2", casting="same_kind")
        fits = routed.ndim > 1 and routed.size and len(routed) == rows and (narrow == routed).all()
    except (ValueError, TypeError, EOFError, MemoryError):
        fits = False
    if fits:
        exact.experts = Experts(0, narrow.shape[1:], narrow.tobytes())
    else:
        exact.spoil("bad_experts", f"the routed experts are not an array of {rows} rows")


def _object(owner: Json, name: str) -> Json:
    value = owner.get(name)
    return value if isinstance(value, dict) else {}


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
