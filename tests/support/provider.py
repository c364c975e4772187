"""A mock of Daytona's HTTP API on loopback.

Each sandbox is Harbor's own command server, in namespaces of its own. Its network is shared only
if the request leaves it open.
"""

import asyncio
import importlib.util
import json
import secrets
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import aiohttp
from aiohttp import web

KEY = "dtn_only-the-workers-know-this"
_UNUSED = {"organizationId": "o", "name": "n", "user": "root", "env": {}, "public": False}
_UNUSED |= {"kvm": False, "target": "us", "cpu": 1, "gpu": 0, "memory": 1, "disk": 1}


class Box:
    def __init__(self, root, asked):
        self.root, self.asked, self.commands = root, asked, {}

    async def start(self):
        harbor = Path(importlib.util.find_spec("harbor").origin).parent
        shown = ["/usr", "/etc", sys.prefix, sys.base_prefix]
        self.process = await asyncio.create_subprocess_exec(
            *(
                "bwrap",
                "--unshare-pid",
                "--unshare-ipc",
                "--die-with-parent",
                "--bind",
                self.root,
                "/",
            ),
            *("--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
            *("--cap-add", "CAP_DAC_OVERRIDE", "--cap-add", "CAP_FOWNER"),
            *(["--unshare-net"] if self.asked.get("networkBlockAll") else []),
            *(word for path in shown for word in ("--ro-bind", path, path)),
            *(
                w
                for n in ("bin", "sbin", "lib", "lib64")
                for w in ("--symlink", f"usr/{n}", f"/{n}")
            ),
            *("--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", "/var/tmp"),
            *(sys.executable, "-m", "uvicorn", "server:app", "--uds=/.server", "--lifespan=off"),
            *("--log-level=error", f"--app-dir={harbor}/environments/singularity"),
            env={"PATH": "/usr/bin", "SINGULARITY_WORKDIR": "/"},
        )
        self.http = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(self.root / ".server"), force_close=True)
        )
        while True:
            assert self.process.returncode is None
            try:
                return await self.execute("true")
            except aiohttp.ClientError:
                await asyncio.sleep(0.05)

    async def execute(self, command):
        async with self.http.post("http://box/exec", json={"command": command}) as response:
            return await response.json()

    async def stop(self):
        self.process.kill()
        await self.process.wait()
        await asyncio.gather(*self.commands.values(), return_exceptions=True)
        await self.http.close()
        shutil.rmtree(self.root, ignore_errors=True)


class MockProvider:
    """`refuse(request)` may return a response that takes the place of the real one."""

    def __init__(self):
        self.boxes, self.asked = {}, []
        self.refuse = self.lose = lambda request: None
        self._folder = tempfile.TemporaryDirectory(prefix="provider-")
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self):
        self.run(self._start())
        self.env = {"DAYTONA_API_URL": self.url, "DAYTONA_API_KEY": KEY}
        return self

    def __exit__(self, *_):
        for id in list(self.boxes):
            self.run(self.remove(id))
        self.run(self._runner.cleanup())
        self._folder.cleanup()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(120)

    async def remove(self, id):
        await self.boxes.pop(id).stop()

    async def _start(self):
        app = web.Application(middlewares=[self._guard], client_max_size=1 << 28)
        session = "/toolbox/{id}/process/session"
        app.router.add_post("/sandbox", self._create)
        app.router.add_get("/sandbox", self._list)
        app.router.add_route("*", "/sandbox/{id}", self._show_or_delete)
        app.router.add_post("/toolbox/{id}/files/bulk-upload", self._upload)
        app.router.add_post(session, self._nothing)
        app.router.add_post(session + "/{session}/exec", self._execute)
        app.router.add_get(session + "/{session}/command/{command}{logs:(/logs)?}", self._result)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    @web.middleware
    async def _guard(self, request, handler):
        if (key := request.headers.get("Authorization")) != f"Bearer {KEY}":
            return web.json_response({"message": f"unknown key {key}"}, status=401)
        if "id" in request.match_info and request.match_info["id"] not in self.boxes:
            return web.json_response({"message": "no such sandbox"}, status=404)
        if (refusal := self.refuse(request)) is not None:
            return refusal
        return await handler(request)

    def _described(self, id):
        asked = self.boxes[id].asked
        known = {"id": id, "state": "started", "toolboxProxyUrl": f"{self.url}/toolbox"}
        return _UNUSED | known | {"labels": asked["labels"], "networkBlockAll": True}

    async def _create(self, request):
        self.asked.append(await request.json())
        (root := Path(self._folder.name, id := secrets.token_hex(4))).mkdir()
        await (box := Box(root, self.asked[-1])).start()
        self.boxes[id] = box
        return web.json_response(self._described(id))

    async def _list(self, request):
        labels = json.loads(request.query["labels"]).items()
        found = [id for id, box in self.boxes.items() if labels <= box.asked["labels"].items()]
        return web.json_response({"items": list(map(self._described, found)), "nextCursor": None})

    async def _show_or_delete(self, request):
        described = self._described(id := request.match_info["id"])
        if request.method == "DELETE":
            await self.remove(id)
        return web.json_response(described)

    async def _upload(self, request):
        form = await request.post()
        root = self.boxes[request.match_info["id"]].root
        Path(f"{root}/{form['files[0].path']}").write_bytes(form["files[0].file"].file.read())
        return web.json_response({})

    async def _nothing(self, request):
        return web.Response()

    async def _execute(self, request):
        box, id = self.boxes[request.match_info["id"]], secrets.token_hex(4)
        box.commands[id] = asyncio.create_task(box.execute((await request.json())["command"]))
        if (loss := self.lose(request)) is not None:  # The command has run, and is reported lost.
            return loss
        return web.json_response({"cmdId": id})

    async def _result(self, request):
        """It waits for the command, which spares the tests Harbor's second between polls."""
        id = request.match_info["command"]
        try:
            done = await asyncio.shield(self.boxes[request.match_info["id"]].commands[id])
        except aiohttp.ClientError:
            return web.json_response({"message": "no such sandbox"}, status=404)
        if request.match_info["logs"]:
            return web.json_response({"output": "", "stdout": done["stdout"] or "", "stderr": ""})
        return web.json_response({"id": id, "command": "", "exitCode": done["return_code"]})
