"""An agent program: one model call."""

import json
import os
from pathlib import Path
from urllib.request import Request, urlopen

messages = json.loads(Path(os.environ["ROLLPOOL_MESSAGES_FILE"]).read_text())
urlopen(
    Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": "any", "messages": messages}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    )
).close()
