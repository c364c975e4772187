"""A browser task: order the paint whose colour a shop's page shows, which takes a screenshot.

    apt-get install chromium && npm install --global @playwright/mcp@0.0.86
    rollpool run examples/tools/browser.py -n 2 --model NAME --base-url URL --max-turns 10

The model must take images. The site, Chromium and Playwright's MCP server all run in the rollout's
sandbox, whose network is closed, so the model can visit nothing else. That sandbox shows programs
under /usr. For a server elsewhere, add `--sandbox mounts=FOLDER --set server=FOLDER/PROGRAM`.

The server names its files by the time, and shows the names to the model. So a rollout whose worker
is lost samples anew from its first tool result.
"""

import random
import re
import struct

import rollpool as rp

PORT = 8000  # Each sandbox has a loopback of its own.
PAINTS = {"red": (220, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 220), "yellow": (240, 220, 0)}
PAGE = """<title>Paint shop</title>
<img src="sample.bmp" alt="Your sample" width="200" height="200">
<form action="thanks.html">{buttons}</form>"""
BUTTON = '<button name="paint" value="{0}">Order {0}</button>'
TOOLS = ["browser_navigate", "browser_snapshot", "browser_take_screenshot", "browser_click"]


def one_pixel(red: int, green: int, blue: int) -> bytes:
    """A BMP file."""
    header = struct.pack("<2sI4xIIHHHH", b"BM", 30, 26, 12, 1, 1, 1, 24)
    return header + bytes([blue, green, red, 0])


class Order(rp.Task):
    prompt: str = f"Visit http://localhost:{PORT}/ and order, once, the paint of the sample there."
    sandbox: rp.Sandbox | None = rp.Sandbox(isolated=True)
    paint: str
    server: str
    chromium: str

    async def setup(self, runtime: rp.Runtime) -> None:
        buttons = "".join(map(BUTTON.format, PAINTS))
        await runtime.write("/tmp/site/index.html", PAGE.format(buttons=buttons))
        await runtime.write("/tmp/site/sample.bmp", one_pixel(*PAINTS[self.paint]))
        await runtime.write("/tmp/site/thanks.html", "Thank you for your order.")
        serve = (
            f"python3 -m http.server {PORT} -b 127.0.0.1 -d /tmp/site >/dev/null 2>/tmp/site.log"
        )
        await runtime.background(["sh", "-c", serve])
        is_up = f"until echo >/dev/tcp/127.0.0.1/{PORT}; do sleep 0.1; done"
        await runtime.run(["bash", "-c", is_up], timeout=60, check=True)

    def toolsets(self):
        # Chromium's own sandbox cannot start inside another.
        flags = ["--headless", "--isolated", "--no-sandbox", "--viewport-size=640x400"]
        flags += ["--timeout-action=60000", f"--executable-path={self.chromium}"]
        return [rp.MCPServer([self.server, *flags], tools=TOOLS, placement="runtime")]

    @rp.reward
    async def ordered(self, runtime: rp.Runtime) -> float:
        log = (await runtime.read("/tmp/site.log")).decode(errors="replace")
        return float(re.findall(r"GET /thanks\.html\?paint=(\w+)", log) == [self.paint])


class PaintShop(rp.Taskset[Order]):
    size: int = 20
    server: str = "playwright-mcp"
    chromium: str = "/usr/lib/chromium/chromium"

    def load(self):
        for seed in range(self.size):
            paint = random.Random(seed).choice(list(PAINTS))
            yield Order(id=seed, paint=paint, server=self.server, chromium=self.chromium)
