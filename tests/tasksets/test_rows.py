import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rollpool.tasksets.rows import read_rows
from rollpool_protocol.errors import UsageError

PAIRS = [("Bond, número?", "007"), ("Two\nlines; one cell", "1.50"), ("Sodium?", "NA")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CSV = 'question,answer\n"Bond, número?",007\n"Two\nlines; one cell",1.50\nSodium?,NA\n'
SEMICOLONS = 'question;answer\nBond, número?;007\n"Two\nlines; one cell";1.50\nSodium?;NA\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi", "name": "A"}]

SAME_TASKS = {
    "plain.csv": CSV.encode(),
    "bom.CSV": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "semicolons.csv": SEMICOLONS.encode(),
    "excel-hint.csv": f"sep=;\n{SEMICOLONS}".encode(),
    "utf16.tsv": SEMICOLONS.replace(";", "\t").replace("s\t ", "s; ").encode("utf-16"),
    "header.csv": CSV.replace("question,answer", " Problem , ANSWER ").encode(),
    "title-and-blanks.csv": f"My quiz\n\n{CSV}\n,\n".encode(),
    "plain.jsonl": JSONL.encode(),
    "bom-and-blanks.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "bare-number.jsonl": JSONL.replace('"1.50"', "1.50").encode(),
    "lines.json": JSONL.encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
}
GOOD = b'{"prompt": "a", "answer": "b"}\n'
BAD_FILES = {
    "cut.jsonl": (GOOD + b'\n{"prompt": "a", \n' + GOOD, "line 3: this row is not valid JSON"),
    "scalar.jsonl": (GOOD + b"7\n", "line 2: this row is not an object"),
    "columns.jsonl": (b'{"input": "a", "answer": 1}', r"line 1: the columns are \['input'"),
    "null.json": (b"[\n" + GOOD + b',{"prompt": "a", "answer": null}]', "line 3: the answer is e"),
    "unclosed.json": (b"[" + GOOD, "never closed"),
    "list.jsonl": (b'{"prompt": "a", "answer": [1]}', "line 1: the answer is not a single"),
    "chat.jsonl": (b'{"prompt": [{"from": "me"}], "answer": 1}', "line 1: the prompt is neither"),
    "surrogate.jsonl": (rb'{"prompt": "\ud800", "answer": 1}', "line 1: .* not text"),
    "deep.jsonl": (b'{"prompt": ' + b"[" * 100_000, "line 1: .*nested too deeply"),
    "empty.jsonl": (b"", "has no rows"),
    "headless.csv": (b"1+1?,2\n", "found no header"),
    "spill.csv": (b'prompt,answer\n"a\nb",1\nc,1,000\n', "line 4: this row has 3 cells"),
    "short.csv": (b"prompt,answer\na\n", "line 2: the answer is empty"),
    "no-prompt.csv": (b"prompt,answer\n,1\n", "line 2: the prompt is empty"),
    "quote.csv": (b'prompt,answer\n"a,1\nb,2\n', "line 2: .*quotation marks"),
    "twice.csv": (b"prompt,answer,Answer\na,1,2\n", "two columns are called 'answer'"),
    "latin.csv": (b"prompt,answer\ncaf\xe9,1\n", "line 2: .*Save the file as UTF-8"),
    "fake.parquet": (GOOD, "cannot be read as Parquet"),
    "sheet.xlsx": (b"PK", "must end in one of"),
}


@pytest.mark.parametrize("name", SAME_TASKS)
def test_files_as_people_save_them_give_the_same_rows(tmp_path: Path, name: str) -> None:
    (tmp_path / name).write_bytes(SAME_TASKS[name])
    assert [(row.prompt, row.answer) for row in read_rows(tmp_path / name)] == PAIRS


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_line_and_the_cause(tmp_path: Path, name: str) -> None:
    content, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read_rows(tmp_path / name)


def test_a_missing_file_is_a_usage_error(tmp_path: Path) -> None:
    with pytest.raises(UsageError, match=r"absent\.csv: No such file"):
        read_rows(tmp_path / "absent.csv")


def test_chat_prompts_are_the_same_from_jsonl_and_parquet(tmp_path: Path) -> None:
    record = {"Prompt": CHAT, "answer": 0, "level": 3}
    (tmp_path / "chat.jsonl").write_text(json.dumps(record))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "chat.parquet")
    for name in ("chat.jsonl", "chat.parquet"):
        assert [(row.prompt, row.answer) for row in read_rows(tmp_path / name)] == [(CHAT, "0")]


def test_a_long_cell_is_read_whole(tmp_path: Path) -> None:
    (tmp_path / "long.csv").write_text(f"prompt,answer\n{'a' * 200_000},1\n")
    assert len(read_rows(tmp_path / "long.csv")[0].prompt) == 200_000
