"""Find the answer in a reply, in linear time and without looking at the reference."""

import re

_THINKING_ENDS = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_THINKING_STARTS = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_BRACE = re.compile(r"\\.|[{}]")
_BOX = re.compile(r"\\(?:boxed|fbox)(?: *+\{(?! *+\})| ++(?P<bare>[^\s${]++))")
_TAG = re.compile(r"<answer>", re.IGNORECASE)
_TAG_END = re.compile(r"</answer>", re.IGNORECASE)
_MARKER = re.compile(
    r"(?:^####(?=[^\n]*+\s*+\Z)|\b(?:answer|(?:correct|best) (?:option|choice))"
    r"(?:\*\*)? ?(?:is\b:?|:))(?:\*\*(?=\s))?\s*+",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_ENDS = re.compile(r"(?<!\\[\[(])\n|(?<=\.) (?=[A-Z])")
_BOLD = re.compile(r"\*\*([^*\n]++)\*\*")
_FENCE = re.compile(r"^( {0,8})(`{3,}+)([^`\n]*+)$", re.MULTILINE)


def spoken(reply: str) -> str:
    """The reply without its thinking, even if that was cut off."""
    return _THINKING_STARTS.split(_THINKING_ENDS.split(reply)[-1], maxsplit=1)[0]


def braced(text: str, start: int) -> str:
    """The text from `start` to its closing brace; nothing if the reply was cut before it."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()]
    return ""


def boxed(reply: str) -> str | None:
    r"""What the last `\boxed{...}` holds: None if there is no box, and "" if it is never closed."""
    text = spoken(reply)
    if (box := _last(_BOX, text)) is None:
        return None
    return (box["bare"] or braced(text, box.end())).strip()


def tagged(reply: str) -> str | None:
    """What the last `<answer>` tag holds: None if there is none, and "" if it is never closed."""
    text = spoken(reply)
    if (tag := _last(_TAG, text)) is None:
        return None
    end = _TAG_END.search(text, tag.end())
    return text[tag.end() : end.start()].strip() if end else ""


def stated(reply: str) -> str:
    """The last box, `<answer>` tag, "the answer is" or closing bold text; else the whole reply."""
    for find in boxed, tagged:
        if (found := find(reply)) is not None:
            return found
    text = spoken(reply).strip()
    if marker := _last(_MARKER, text):
        return _SENTENCE_ENDS.split(text[marker.end() :], maxsplit=1)[0].strip()
    bold = list(_BOLD.finditer(text.rpartition("\n")[2]))
    # Two in one line may be a hedge, and "2**3 + 4**5" is no bold text.
    if len(bold) == 1 and not bold[0].string[: bold[0].start()][-1:].isalnum():
        return bold[0][1].strip()
    return text


def code_block(reply: str, *languages: str) -> str:
    """The last fenced block in one of `languages`, else the last with none, else the reply."""
    text = spoken(reply).replace("\r\n", "\n")
    blocks: dict[bool, str] = {}
    opening = None
    for fence in _FENCE.finditer(text):
        if opening is None:
            opening = fence
        elif len(fence[2]) >= len(opening[2]) and not fence[3].strip():
            language = opening[3].strip().lower()
            if language in languages or not language or not languages:
                lines = text[opening.end() + 1 : fence.start()].split("\n")
                body = "\n".join(line.removeprefix(opening[1]) for line in lines)
                blocks[bool(language) or not languages] = body
            opening = None
    return blocks.get(True, blocks.get(False, text)).strip("\n")


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    last = None
    for last in pattern.finditer(text):  # noqa: B007
        pass
    return last
