"""Whether a rebuilt world shows the model what the recorded one did.

Recovery and `rescore` both decide by `gist`. Any text may name something that a later reply relies
on, such as a temporary file, a commit or a port. So only text that can name nothing is passed over.
A tool that is not `stateful` has rebuilt nothing, so its recorded text stands in any case.
"""

import re
from typing import Any

from pydantic import BaseModel

from rollpool_episode import json_text
from rollpool_episode.api.toolset import own_sandbox
from rollpool_episode.trace.history import Message
from rollpool_protocol.messages.events import ToolRun
from rollpool_worker.dialects.form import canonical
from rollpool_worker.rollout.context import RolloutContext
from rollpool_worker.tools.toolbox import Mounted
from rollpool_worker.usercode.signatures import Tool

_DURATION = r"""
    (?: ^ | (?<=[\s(\[=:,]) | (?<=\\[nt]) )  # A word of its own, also in escaped JSON.
    (?: (?:\d+m)? \d+\.\d+ [ ]? (?:[mµun]?s|secs?|seconds?) (?:[ ]\(\d+:\d\d:\d\d\))?
      | \d+ [ ]? [mµun]s
      | (?:in|took) [ ] (?:\d+m[ ]?)? \d+ [ ]? (?:s|seconds?) )
    (?! [\w/-] | \.\w )
"""
_LISTED_TIME = r"""
    ( [-a-z] [-rwxsStT]{9} \S? (?:[ ]+\S+){4} [ ] )  # The columns of `ls -l` before the time.
    [A-Z][a-z]{2} [ ]+ \d+ [ ] \d\d:\d\d
"""
_OBJECT_ADDRESS = r"[ ]at[ ]0x[0-9a-f]+>"
_CODEX_HEADER = r"\AChunk[ ]ID:[ ]\w+$ | ^Original[ ]token[ ]count:[ ]\d+(?=\nOutput:)"
_IN_RESULTS = re.compile(
    "|".join([_DURATION, _LISTED_TIME, _OBJECT_ADDRESS, _CODEX_HEADER]), re.VERBOSE | re.MULTILINE
)
# The date, as agent programs put it in their instructions.
_IN_INSTRUCTIONS = re.compile(
    r"(<current_date>|Today's date(?: is|:) )(?:\d{4}[-/]\d\d[-/]\d\d|\w{3} \w{3} \d\d \d{4})"
)


def gist(message: Message) -> bytes:
    """What must be equal for a message to stand for a recorded one."""
    message = canonical(message)
    if message["role"] != "assistant":
        nameless = _IN_RESULTS if message["role"] == "tool" else _IN_INSTRUCTIONS
        message = message | {"content": _without(nameless, message.get("content"))}
    return json_text.encode(message)


def may_stand(
    recorded: ToolRun, now: ToolRun, rollout: RolloutContext, mounted: Mounted | None
) -> bool:
    """Whether the model may keep an earlier attempt's result. If not, the attempt goes live."""
    if recorded.body == now.body:
        return recorded.failed == now.failed or rollout.is_in_kept_turns  # A trace does not say.
    if recorded.failed != now.failed or rollout.job.agent.replay == "strict":
        return False
    if mounted is None or not mounted.stateful:
        return True
    return gist(json_text.decode(recorded.body)) == gist(json_text.decode(now.body))


def state_of(rollout: RolloutContext, mounted: Mounted) -> str | None:
    """A print of the rollout's state that a tool can change, or None if some is out of sight."""
    is_own = mounted.tool.name not in rollout.job.toolbox.tools and mounted.stateful
    method = mounted.tool.method if isinstance(mounted.tool, Tool) else None
    if (
        (is_own and mounted.remote)
        or (method and method.wants_runtime)
        or own_sandbox(mounted.toolset)
    ):
        return None
    given = rollout.arguments(method).values() if method else ()
    models = [(each, each.__pydantic_private__) for each in given if isinstance(each, BaseModel)]
    return repr([models, is_own and vars(mounted.toolset)])


def _without(nameless: re.Pattern[str], content: Any) -> Any:
    if isinstance(content, str):
        return nameless.sub(r"\1<any>", content)
    if isinstance(content, list):
        return [_without(nameless, part) for part in content]
    if isinstance(content, dict) and "text" in content:
        return content | {"text": _without(nameless, content["text"])}
    return content
