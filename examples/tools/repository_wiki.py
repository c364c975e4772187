"""Questions about code repositories, whose tools are those of a remote MCP server.

    rollpool run examples/tools/repository_wiki.py --model NAME --base-url URL --max-turns 8

By default that is DeepWiki's public server, which the workers must be able to reach. `--set url=`
names another with the same tools. The tests use a local one, and DeepWiki has never been called.
"""

import os

import rollpool as rp
from rollpool import graders

LANGUAGES = {"pallets/flask": "Python", "BurntSushi/ripgrep": "Rust", "gohugoio/hugo": "Go"}


class Question(rp.Task):
    answer: str

    @rp.reward
    async def correct(self, trace: rp.Trace) -> float:
        return float((graders.tagged(trace) or "").lower() == self.answer.lower())

    @rp.metric
    async def lookups(self, trace: rp.Trace) -> float:
        return sum(message["role"] == "tool" for message in trace.messages)


class RepositoryWiki(rp.Taskset[Question]):
    url: str = "https://mcp.deepwiki.com/mcp"

    def load(self):
        for repository, language in LANGUAGES.items():
            prompt = (
                f"In which language is most of {repository} written? Look it up, and give the "
                "language's name in <answer></answer> tags."
            )
            yield Question(prompt=prompt, answer=language)

    def toolsets(self):
        # This runs in the worker, so the key never passes through the broker. The server keeps no
        # state, so one session serves all of a worker's rollouts.
        key = os.environ.get("WIKI_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        tools = ["read_wiki_structure", "read_wiki_contents"]
        return [rp.MCPServer(url=self.url, headers=headers, tools=tools)]
