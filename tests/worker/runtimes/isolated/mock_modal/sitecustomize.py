"""Sends Modal's calls to the mock provider, once they fit the signatures of Modal's library."""

import inspect
import json
import os
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import modal


def like(real):
    signature = inspect.signature(real.aio)

    def replacing(mock):
        def checked(*arguments, **options):
            signature.bind_partial(*arguments, **options)
            return mock(*arguments, **options)

        return SimpleNamespace(aio=checked)

    return replacing


async def ask(method, path, **options):
    headers = {"Authorization": f"Bearer {os.environ['DAYTONA_API_KEY']}"}
    async with (
        aiohttp.ClientSession(os.environ["DAYTONA_API_URL"], headers=headers) as http,
        http.request(method, path, **options) as response,
    ):
        if response.status == 429:
            raise modal.exception.ResourceExhaustedError("too many sandboxes")
        response.raise_for_status()
        return await response.json()


def method(function):
    return SimpleNamespace(aio=function)


def giving(value):
    async def give(**_):
        return value

    return method(give)


def sandbox(id):
    async def execute(_shell, _flag, line, **_):
        assert len(line) < 1 << 16
        session = f"/toolbox/{id}/process/session/s"
        command = (await ask("POST", f"{session}/exec", json={"command": line}))["cmdId"]
        status = (await ask("GET", f"{session}/command/{command}"))["exitCode"]
        output = (await ask("GET", f"{session}/command/{command}/logs"))["stdout"]
        stdout, stderr = (SimpleNamespace(read=giving(data)) for data in (output.encode(), b""))
        return SimpleNamespace(stdout=stdout, stderr=stderr, wait=giving(status))

    def upload(source, target):
        form = aiohttp.FormData({"files[0].path": target})
        form.add_field("files[0].file", Path(source).read_bytes(), filename="file")
        return ask("POST", f"/toolbox/{id}/files/bulk-upload", data=form)

    return SimpleNamespace(
        object_id=id,
        exec=method(execute),
        filesystem=SimpleNamespace(copy_from_local=method(upload)),
        terminate=method(lambda: ask("DELETE", f"/sandbox/{id}")),
        wait=giving(0),
        poll=giving(None),
    )


@like(modal.App.lookup)
async def look_up(name, **_):
    return SimpleNamespace(app_id=name)


@like(modal.Sandbox.create)
async def create(*_, tags, block_network, **options):
    asked = {name: options.get(name) for name in ("timeout", "idle_timeout", "cpu", "memory")}
    asked |= {"labels": tags, "networkBlockAll": block_network}
    asked["exposed"] = [name for name in options if "ports" in name] + list(options["secrets"])
    return sandbox((await ask("POST", "/sandbox", json=asked))["id"])


@like(modal.Sandbox.list)
async def find(app_id, tags):
    assert app_id == "rollpool"
    for found in (await ask("GET", "/sandbox", params={"labels": json.dumps(tags)}))["items"]:
        yield sandbox(found["id"])


modal.App.lookup, modal.Sandbox.create, modal.Sandbox.list = look_up, create, find
