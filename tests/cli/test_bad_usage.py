import shlex
import sys

import pytest
from cli_runs import QUIZ

from rollpool.cli import main

RUN = "run arithmetic -n1 --model=m --base-url=URL"
HUGE = "9" * 30
WRONG = {
    "rum": "No such command",
    "run arithmetic": "--model",
    f"{RUN} --concurency=3": "--concurrency",
    f"{RUN} --top-p=0.9": "--sampling top_p=VALUE",
    "run wiki-search --model=m --base-url=URL": "--set judge.model=NAME",
    f"{RUN} -n0": "--tasks",
    f"{RUN} -n{HUGE}": "tasks must be",
    f"{RUN} -rmany": "--rollouts",
    f"{RUN} --workers=0": "from 1",
    f"{RUN} --workers=4:2": "between 4 and 2",
    f"{RUN} --workers=some": "such as 4",
    f"{RUN} --capacity=0": "--capacity",
    f"{RUN} --memory-limit=lots": "such as 500MB",
    f"{RUN} --memory-limit=0": "at least",
    f"{RUN} --memory-limit={HUGE}": "--memory-limit",
    f"{RUN} --priority=nan": "priority",
    f"{RUN} --requests-per-minute=inf": "per",
    f"{RUN} --max-tokens={HUGE}": "max_tokens",
    f"{RUN} --sampling=hot": "KEY=VALUE",
    f"{RUN} --sampling=n=4": "more rollouts",
    f"{RUN} --sampling=temperature=NaN": "plain JSON",
    f"{RUN} --sampling=stop={'[' * 5000}{']' * 5000}": "nested",
    f"{RUN} --timeout=grading=3": "'scoring'",
    f"{RUN} --timeout=setup=soon": "number",
    f"{RUN} --retry=crash=1": "'model'",
    f"{RUN} --limit=size=1": "task_bytes",
    f"{RUN} --limit=task_bytes=big": "not a size",
    f"{RUN} --limit=task_bytes=0": "task_bytes",
    f"{RUN} '--header=a b=c'": "header",
    f"{RUN} --api-key-env=UNSET_FOR_TEST": "UNSET_FOR_TEST is not set",
    f"{RUN} --model=": "model",
    f"{RUN} --model=caf\udce9": "UTF-8",
    f"{RUN} --out=caf\udce9": "UTF-8",
    f"{RUN} --local": "leave out --base-url",
    f"{RUN} --broker=http://x": "tcp://HOST:PORT",
    f"{RUN} --broker=ipc://absent --workers=2": "rollpool worker",
    f"{RUN} --out=file.txt": "is a file",
    f"{RUN} --out=file.txt/below": "cannot use",
    f"{RUN} --set=sed=1": "Did you mean 'seed'",
    f"{RUN} --set=seed=x": "--set FIELD=VALUE",
    "run arithmetic -n1 --model=m": "--base-url URL",
    "run arithmetic -n1 --model=m --base-url=localhost:8000": "such as http://",
    "run arithmetic -n1 --model=m --base-url=URL/chat/completions": "off the end",
    "run arithmetic --model=m --base-url=URL": "with -n",
    "run gsm8 --model=m --base-url=URL": "Did you mean 'gsm8k'",
    "run '' --model=m --base-url=URL": "no taskset named",
    f"run {'x' * 300} --model=m --base-url=URL": "no taskset named",
    f"run {'x' * 300}.py --model=m --base-url=URL": "no file",
    "run absent.py:Quiz --model=m --base-url=URL": "no file absent.py",
    "run absent.inner:Quiz --model=m --base-url=URL": "no module",
    "run a/b:Quiz --model=m --base-url=URL": "neither a module",
    "run json:Quiz --model=m --base-url=URL": "no subclass of rp.Taskset",
    "run rollpool.tasksets.gsm8k:GSM --model=m --base-url=URL": "gsm8k:GSM8K",
    "broker --bind=5555": "tcp://HOST:PORT",
    "broker --bind=127.0.0.1:0 --state=file.txt": "is a file",
    "broker --bind=127.0.0.1:0 --liveness=nan": "--liveness",
    "worker": "--broker",
    "worker --broker=ipc://absent --grace=nan": "grace",
    "status --broker=ipc://": "not an address",
    "status --broker=tcp://*:7420": "the broker's host",
    "bench chaos --rollouts=0": "--rollouts",
}


@pytest.mark.parametrize(("line", "words"), WRONG.items(), ids=[ascii(k)[-50:] for k in WRONG])
def test_wrong_usage_gets_one_message(line, words, model, tmp_path, monkeypatch, capsys):
    (tmp_path / "file.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["rollpool", *shlex.split(line.replace("URL", model.url))])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as exit:
        main()
    printed, complaint = capsys.readouterr()
    assert (exit.value.code, printed, complaint.count("Error: ")) == (2, "", 1)
    assert words in complaint
    assert [path.name for path in tmp_path.iterdir()] == ["file.txt"]


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "data.jsonl"), ('{"question": "a", "answer": "b"}\n{oops\n', "line 2")],
    ids=["absent", "damaged"],
)
def test_a_bad_data_file_gets_one_message_and_leaves_no_folder(runs, tmp_path, content, words):
    if content is not None:
        (tmp_path / "data.jsonl").write_text(content)
    done = runs.run(taskset="data.jsonl")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr
    assert not runs.out.exists()


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("class Question", "1 / 0\nclass Question", 2),
        ("return [Question", "1 / 0; return [Question", 1),
        ("    def load", "    def toolsets(self):\n        1 / 0\n    def load", 1),
        ("return float(", "1 / 0; return float(", 1),
    ],
    ids=["import", "load", "toolsets", "reward"],
)
def test_an_error_in_the_users_code_shows_their_traceback_alone(runs, tmp_path, old, new, status):
    (tmp_path / "quiz.py").write_text(QUIZ.replace(old, new))
    done = runs.run()
    assert done.returncode == status
    (frame,) = [line for line in done.stderr.splitlines() if line.lstrip().startswith('File "')]
    assert "quiz.py" in frame
    assert "1 / 0" in done.stderr and "ZeroDivisionError" in done.stderr


def test_a_taskset_with_no_tasks_is_bad_input(runs):
    done = runs.run("--set=size=0")
    assert (done.returncode, done.stdout, done.stderr) == (2, "", "Error: Quiz has no tasks.\n")
