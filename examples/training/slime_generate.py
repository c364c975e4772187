"""A generate function for slime. Run this file for the data, put its folder on PYTHONPATH, and add:

--prompt-data recall.jsonl --input-key prompt --apply-chat-template
--custom-generate-function-path slime_generate.generate --rollout-max-response-len 32
"""

import json
from pathlib import Path

from recall import Recall

import rollpool as rp
from rollpool.trainers import dataset
from rollpool.trainers.slime import generate_function

generate = generate_function(rp.AsyncPool(workers=1), Recall(), {"max_tokens": 3})

if __name__ == "__main__":
    Path("recall.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in dataset(Recall())))
