import shutil
import subprocess

import pytest

import rollpool as rp
from rollpool_episode.trace.files import encode_line
from support.quiz import Question, play
from support.sandboxes import Workshop, in_turn, sh

COMMIT = "git add -A && git -c user.name=a -c user.email=a@a.test commit -qm change"
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


class Report(Question):
    def finalize(self, runtime: rp.Runtime):
        for path in ("text", "binary", "long", "missing"):
            runtime.keep(path, max_bytes=10)

    @rp.metric
    def size(self, trace: rp.Trace) -> float:
        return len(trace.artifacts["text"].data)


def test_kept_files_are_read_back_from_the_trace_file(pool, model, tmp_path):
    model.script = in_turn(sh(r"printf é >text; printf '\377\0' >binary; seq 10 >long"))
    trace = play(pool, model.agent(), Report(), Workshop())
    (tmp_path / "traces.jsonl").write_bytes(encode_line(trace))
    (kept,) = (trace.artifacts for trace in rp.read_traces(tmp_path))
    assert (kept["text"].content, kept["binary"].data) == ("é", b"\xff\0")
    assert "limit of 10 bytes" in kept["long"].omitted and "No such file" in kept["missing"].omitted
    assert trace.metrics == {"size": 2}


class Repair(Question):
    async def setup(self, runtime: rp.Runtime):
        await runtime.write("code", "old\n")
        await runtime.run(["sh", "-c", f"git init -q && {COMMIT} && git tag start"])

    async def finalize(self, runtime: rp.Runtime):
        await runtime.keep_patch(base="start", max_bytes=2000)


@needs_git
def test_the_patch_holds_commits_edits_and_new_files_and_applies(pool, model, tmp_path):
    line = rf"echo new >code; {COMMIT}; printf '\377\0' >'a b'; touch $TMPDIR/scratch"
    model.script = in_turn(sh(line))
    patch = play(pool, model.agent(), Repair(), Workshop()).artifacts["patch"]
    (tmp_path / "code").write_text("old\n")
    subprocess.run(["git", "apply"], input=patch.data, cwd=tmp_path, check=True)
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {
        "code": b"new\n",
        "a b": b"\xff\0",
    }


@needs_git
@pytest.mark.parametrize(("line", "why"), [("seq 9999 >code", "2,000"), ("rm -rf .git", "failed")])
def test_a_patch_that_the_agent_has_spoilt_is_noted_and_the_rollout_scored(pool, model, line, why):
    model.script = in_turn(sh(line))
    trace = play(pool, model.agent(), Repair(), Workshop())
    assert trace.reward == 1 and why in trace.artifacts["patch"].omitted


@needs_git
@pytest.mark.parametrize(
    ("litter", "left_out"),
    [
        ("git init -q scratch", "scratch/"),
        ("head -c 1500000 /dev/urandom >out.bin", "out.bin"),
        ("mkdir env; for n in {1..300}; do echo >env/$n.py; done", "env/99.py"),
        ("touch $'a\\nb' $'\\xff'; mkfifo pipe; ln -s pipe link", "a\nb"),
    ],
)
def test_litter_is_left_out_and_costs_no_part_of_the_fix(pool, model, tmp_path, litter, left_out):
    model.script = in_turn(sh(f"echo new >code; seq 99 >' new*.py'; {litter}"))
    kept = play(pool, model.agent(), Repair(), Workshop()).artifacts
    assert left_out in kept["patch.left_out"].content and len(kept["patch"].data) <= 2000
    (tmp_path / "code").write_text("old\n")
    subprocess.run(["git", "apply"], input=kept["patch"].data, cwd=tmp_path, check=True)
    assert (tmp_path / "code").read_text() == "new\n" and (tmp_path / " new*.py").exists()


class WithoutGit(Question):
    async def setup(self, runtime: rp.Runtime):
        await runtime.enter(None, {"PATH": "/nowhere"})

    async def finalize(self, runtime: rp.Runtime):
        await runtime.keep_patch()


def test_git_that_is_gone_costs_the_patch_and_is_reported(pool, model):
    trace = play(pool, model.agent(), WithoutGit())
    assert (trace.reward, trace.stop_reason) == (1, "workspace_broken")
    assert "No such file" in trace.artifacts["patch"].omitted in trace.stop_detail
