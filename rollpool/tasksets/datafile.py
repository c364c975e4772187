"""A user's own file of prompts and answers, as in `rollpool run questions.csv`."""

from pathlib import Path
from typing import ClassVar, Literal

import rollpool as rp
from rollpool.tasksets.final_number import gives_number
from rollpool.tasksets.rows import read_rows

Grader = Literal["exact", "number"]


class Question(rp.Task):
    answer: str
    grader: Grader = "exact"

    @rp.reward
    async def correct(self, trace: rp.Trace) -> float:
        if self.grader == "number":
            return float(gives_number(trace.last_reply, self.answer))
        return float(trace.last_reply.strip() == self.answer.strip())


class DataFile(rp.Taskset[Question]):
    """One task for each row of a JSONL, JSON, CSV, TSV or Parquet file."""

    name: ClassVar[str] = "datafile"

    path: Path
    grader: Grader = "exact"

    def load(self) -> list[Question]:
        return [
            Question(
                prompt=row.prompt,
                answer=row.numeric_answer() if self.grader == "number" else row.answer,
                grader=self.grader,
            )
            for row in read_rows(self.path)
        ]
