"""A stand-in for the Hugging Face hub's datasets, on loopback."""

import contextlib
import io
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow
import pyarrow.parquet


def parquet(**row):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file)
    return file.getvalue()


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        asked = re.match(r"(/api)?/datasets/([^/]+/[^/?]+)(?:/resolve/\w+/(.+))?", self.path)
        files = self.server.repos.get(asked[2], {}) if asked else {}
        if files and asked[1]:
            size = 1 << 30 if asked[2] == "me/large" else 1000
            siblings = [{"rfilename": name, "size": size} for name in [*files, "README.md"]]
            card = {"configs": [{"config_name": "main"}]}  # Each has one, named as gsm8k's is.
            listing = {"id": asked[2], "sha": "a" * 40, "siblings": siblings, "cardData": card}
            body = json.dumps(listing).encode()
        elif not files or (body := files.get(asked[3])) is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{len(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_datasets(repos, cache):
    """Gives the server, and an environment in which the hub's client asks it and no other."""
    with HTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.repos, server.paths = repos, []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not re.match("(?i)hf_|.*_proxy", k)}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(cache)}
        try:
            yield server, env
        finally:
            server.shutdown()
