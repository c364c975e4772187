"""A toolset with a runtime of its own, apart from the agent's."""

import json
from pathlib import Path

import pytest
from mcp_kit import RAW_SERVER, Kit, follow, run

import rollpool as rp
from support.quiz import Question, Quiz, play, tool_results
from support.sandboxes import Workshop, require_bubblewrap, sh


class Vault(rp.Toolset):
    sandbox = rp.Sandbox(memory_bytes=1 << 28)

    async def setup(self, runtime: rp.Runtime):
        await runtime.write("kept", "in the vault")

    @rp.tool
    def inside(self, runtime: rp.Runtime, line: str) -> str:
        return runtime.run(["sh", "-c", line]).stdout


class Guarded(Question):
    def toolsets(self):
        return [Vault()]


def test_its_tools_and_the_agent_see_none_of_each_others_files(pool, model):
    require_bubblewrap()
    model.script = follow(sh("touch mine; ls"), ("inside", {"line": "ls; cat kept; touch more"}))
    for _ in range(2):  # Each rollout has a new one.
        own, theirs = tool_results(
            play(pool, model.agent(runtime="bubblewrap"), Guarded(), Workshop())
        )
        assert (json.loads(own)["stdout"], theirs) == ("mine\n", "kept\nin the vault")


class Apart(Question):
    def toolsets(self):
        kit, script = Kit("runtime"), Path(RAW_SERVER[-1]).read_text()
        kit.sandbox = rp.Sandbox()
        return [kit, rp.MCPServer(["python3", "-c", script], sandbox=rp.Sandbox())]

    async def setup(self, runtime: rp.Runtime):
        await runtime.write("note.txt", runtime.workdir)


@pytest.mark.slow
def test_a_toolset_and_a_server_run_inside_theirs(pool, model):
    model.script = follow(sh("cat note.txt"), run("os.getcwd()"), ("env", {}))
    agents, kits, servers = tool_results(
        play(pool, model.agent(runtime="subprocess"), Apart(), Workshop())
    )
    folders = {json.loads(agents)["stdout"], kits, json.loads(servers)["cwd"]}
    assert len(folders) == 3 and all("rollpool-work-" in folder for folder in folders)


def test_the_taskset_cannot_share_one(pool, model):
    class Sharing(Quiz):
        def toolsets(self):
            return [Vault()]

    with pytest.raises(rp.PoolError, match=r"Vault needs a runtime.*the task's toolsets"):
        play(pool, model.agent(), Question(), Sharing())
