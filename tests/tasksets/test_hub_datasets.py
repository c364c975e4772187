"""Datasets from a stand-in for the Hugging Face hub, through the hub's real client."""

import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from rollpool.data import hub
from rollpool_protocol.errors import UsageError


def parquet(**row):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file)
    return file.getvalue()


REPOS = {
    "openai/gsm8k": {"main/train-00000-of-00001.parquet": parquet(question="a", answer="#### 1")},
    "nlile/hendrycks-MATH-benchmark": {
        "data/train-00000-of-00001.parquet": parquet(problem="no", answer="0"),
        "data/test-00000-of-00001.parquet": parquet(problem="b", solution=r"\boxed{2}", level=3),
    },
    "me/large": {
        "train-0.jsonl": b'{"prompt": "c", "answer": 3}',
        "train-1.jsonl": b'{"prompt": "never fetched", "answer": 4}',
    },
}
# In a process of its own, because the hub's library reads its settings once, on import.
SCRIPT = """
import sys
from rollpool import UsageError
from rollpool.cli.tasksets import resolve
asked = {"gsm8k": {"split": "train"}, "math": {}, "hf:me/large": {"take": "1"}, "hf:me/no": {}}
for _ in sys.stdin:
    for name, settings in asked.items():
        try:
            print([(t.prompt, t.answer) for t in resolve(name, settings).load()], flush=True)
        except UsageError as error:
            print(error, flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        asked = re.match(r"(/api)?/datasets/([^/]+/[^/?]+)(?:/resolve/\w+/(.+))?", self.path)
        files = REPOS.get(asked[2], {}) if asked else {}
        if files and asked[1]:
            size = 1 << 30 if asked[2] == "me/large" else 1000
            siblings = [{"rfilename": name, "size": size} for name in [*files, "README.md"]]
            body = json.dumps({"id": asked[2], "sha": "a" * 40, "siblings": siblings}).encode()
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


def test_datasets_come_from_the_hub_as_needed_and_then_from_the_cache(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not re.match("(?i)hf_|.*_proxy", k)}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", SCRIPT], env=env, **pipes) as client:
            print(file=client.stdin, flush=True)
            online = [client.stdout.readline().strip() for _ in range(4)]
            server.RequestHandlerClass = lambda *_: None  # It now hangs up on everyone.
            offline = client.communicate("\n", timeout=100)[0].splitlines()
        server.shutdown()
    for lines in online, offline:
        assert lines[:3] == ["[('a', '1')]", "[('b', '2')]", "[('c', '3')]"]
        assert re.match("cannot get me/no .*--set path=FILE", lines[3])
    assert not [path for path in server.paths if "train-1" in path]


def choose(files, configs=(), split=None, config=None):
    listing = hub._Listing("c", dict.fromkeys(files, 1), list(configs))
    return hub._choose("hf:a/b", listing, split, config)


def test_the_card_says_which_files_make_a_split():
    files = ["en/a-1.parquet", "en/a-0.parquet", "en/b.parquet", "fr/a-0.parquet"]
    splits = [{"split": "easy", "path": "en/a-*"}, {"split": "hard", "path": ["en/b.parquet"]}]
    configs = [{"config_name": "en", "data_files": splits}, {"config_name": "fr", "data_dir": "fr"}]
    assert choose(files, configs, "easy", "en") == ["en/a-0.parquet", "en/a-1.parquet"]
    assert choose(files, configs, config="fr") == ["fr/a-0.parquet"]
    with pytest.raises(UsageError, match=r"needs a config.*en, fr"):
        choose(files, configs)
    with pytest.raises(UsageError, match=r"no split 'test'.*easy, hard"):
        choose(files, configs, "test", "en")


def test_without_a_card_the_names_of_the_files_do():
    files = ["test.jsonl", "test.parquet", "train/latest.csv", "dataset_infos.json"]
    assert choose(files, split="test") == ["test.parquet"]
    assert choose(files, split="train") == ["train/latest.csv"]
    with pytest.raises(UsageError, match="needs a split"):
        choose(files)
