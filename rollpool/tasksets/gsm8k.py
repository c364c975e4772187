"""GSM8K: grade-school word problems (Cobbe et al. 2021), graded on the final number."""

import os
from pathlib import Path
from typing import ClassVar, Literal

import rollpool as rp
from rollpool.tasksets.final_number import gives_number
from rollpool.tasksets.rows import read_rows
from rollpool_protocol.errors import UsageError

SYSTEM_PROMPT = "Solve the problem step by step. End with 'The answer is' and the number."


class Problem(rp.Task):
    answer: str

    @rp.reward
    async def correct(self, trace: rp.Trace) -> float:
        return float(gives_number(trace.last_reply, self.answer))


class GSM8K(rp.Taskset[Problem]):
    """The problems of one split from the Hugging Face hub, or those in the file at `path`."""

    name: ClassVar[str] = "gsm8k"

    split: Literal["test", "train"] = "test"
    path: Path | None = None

    def load(self) -> list[Problem]:
        return [
            Problem(prompt=row.prompt, system_prompt=SYSTEM_PROMPT, answer=row.numeric_answer())
            for row in read_rows(self.path or _download(self.split))
        ]


def _download(split: str) -> str:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Read when the library is imported.
    import huggingface_hub as hub

    repo, file = "openai/gsm8k", f"main/{split}-00000-of-00001.parquet"
    if isinstance(cached := hub.try_to_load_from_cache(repo, file, repo_type="dataset"), str):
        return cached
    try:
        # Fails at once on a machine with no network, where a download would retry for 25 s.
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, repo_type="dataset"), timeout=10)
        return hub.hf_hub_download(repo, file, repo_type="dataset")
    except Exception as error:  # Its HTTP library, and so its errors, change between versions.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"cannot get the {split} split of {repo} from the Hugging Face hub ({cause}). "
            "Check the network, or name a local copy with --set path=FILE."
        ) from None
