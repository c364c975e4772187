"""Running a supervisor until it is told to stop."""

import asyncio
import shutil
import signal

import uvloop

from rollpool_worker.node.folder import make_private_folder
from rollpool_worker.node.settings import NodeSettings
from rollpool_worker.node.supervisor import Supervisor


def serve(broker: str, settings: NodeSettings) -> None:
    """A first SIGTERM or Ctrl-C drains the workers. A second hands their rollouts back at once."""

    async def supervise() -> None:
        supervisor = Supervisor(broker, folder, settings)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: supervisor.stop(drain=not supervisor.stopping)
            )
        await supervisor.run()

    folder = make_private_folder()
    try:
        uvloop.run(supervise())
    finally:
        shutil.rmtree(folder, ignore_errors=True)
