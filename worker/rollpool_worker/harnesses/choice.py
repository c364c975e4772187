"""Playing a rollout with the harness that its agent names."""

from rollpool_episode.task import opening_messages
from rollpool_worker.harnesses.custom import play_with
from rollpool_worker.harnesses.loop import play_with_tools
from rollpool_worker.harnesses.skills import with_skills
from rollpool_worker.rollout.play import Play


async def run_harness(play: Play) -> None:
    harness, opening = play.job.agent.harness, opening_messages(play.task)
    if play.job.skills:
        opening = await with_skills(play, opening)
    if isinstance(harness, str):  # The built-in ones differ only in their tools.
        await play_with_tools(play, opening)
    else:
        await play_with(harness, play, opening)
