"""A server with the names and arguments of DeepWiki's tools, on a socket that the test hands it."""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer

server = MCPServer("wiki", log_level="ERROR")
PAGES = {"pallets/flask": "Python", "BurntSushi/ripgrep": "Rust", "gohugoio/hugo": "Haskell"}


@server.tool()
def read_wiki_structure(repoName: str) -> str:
    return "1. Overview"


@server.tool()
def read_wiki_contents(repoName: str) -> str:
    return f"{repoName} is written in {PAGES[repoName]}"


@server.tool()
def ask_question(repoName: str, question: str) -> str:
    return "This one is not offered."


config = uvicorn.Config(server.streamable_http_app(), log_level="error", ws="none")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
