"""Tasks that another framework plays and scores. Adapters subclass this; it is not public."""

from typing import TYPE_CHECKING

from rollpool_episode.task import Task
from rollpool_episode.trace import Trace
from rollpool_protocol.events import Outcome

if TYPE_CHECKING:
    from rollpool_worker.rollout.play import Play


class ForeignTask(Task):
    """Its methods stand in for a harness and for `@reward` methods. They raise Fault."""

    async def conduct(self, play: "Play") -> None:
        raise NotImplementedError

    async def score(self, play: "Play") -> Outcome:
        raise NotImplementedError

    async def score_group(self, play: "Play", traces: list[Trace]) -> Outcome:
        """Called if the class marks it with `@group_reward`. Returns the group's verdict."""
        raise NotImplementedError
