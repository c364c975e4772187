"""The task app on Modal, built from this clone. Edit SERVE, and then:

    modal secret create rollpool-task-app ENVIRONMENT_API_KEY=... OPENAI_API_KEY=...
    modal deploy deploy/modal/task_app.py

The secret holds the key that callers must send, and the model server's key. OPENAI_BASE_URL in it
names another model server.
"""

import os
import subprocess
import sys
from pathlib import Path

import modal

PORT = 8100
# The arguments of `rollpool serve`. A container sees all of its host's cores, so name the workers.
SERVE = ["math", "--workers", "2"]
EXTRAS = "math"

image = modal.Image.debian_slim(python_version="3.11")
if modal.is_local():  # In the container this file lies elsewhere, and the image is built.
    root = Path(__file__).resolve().parents[2]
    image = image.add_local_dir(
        root, "/src", copy=True, ignore=modal.FilePatternMatcher.from_file(root / ".dockerignore")
    ).run_commands(f"pip install -c /src/constraints.txt '/src[{EXTRAS}]'")

app = modal.App("rollpool-task-app", image=image)
secret = modal.Secret.from_name("rollpool-task-app", required_keys=["ENVIRONMENT_API_KEY"])


@app.function(secrets=[secret], cpu=2, memory=4096, timeout=3600, scaledown_window=600)
@modal.concurrent(max_inputs=256)  # As many as `rollpool serve` plays at once.
@modal.web_server(PORT, startup_timeout=600)
def serve() -> None:
    url = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1")
    address = ["--http", f"0.0.0.0:{PORT}", "--base-url", url]
    subprocess.Popen([sys.executable, "-m", "rollpool", "serve", *SERVE, *address])
