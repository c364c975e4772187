"""`rp.Folder`: a task's files, which travel by their hash."""

import hashlib
import os
import random
import shutil

import pytest

import rollpool as rp
from rollpool.client import connection
from rollpool_episode.api.folder import PART_BYTES
from support.processes import wait_until
from support.quiz import Question, Quiz, play

LISTING = "cd data && ./bin/run && cat link 'naïve file' && ls -A . empty && sha256sum <large"


class Supplied(Question):
    files: rp.Folder
    line: str = "cat data/a"

    async def setup(self, runtime: rp.Runtime):
        await runtime.upload(self.files, "data")

    async def finalize(self, runtime: rp.Runtime, trace: rp.Trace):
        trace.fields["seen"] = (await runtime.run(["sh", "-c", self.line], check=True)).stdout


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    (folder / "a").write_text("first\n")
    return folder


def test_the_hash_depends_on_names_and_contents_alone(files, tmp_path):
    digest = rp.Folder(files).digest
    # It names stored tasks, so it may never change.
    assert digest == "sha256:aec9549fb1af1c07b83b0941b5a18467cfe0c9b15025614b4a3d294e9e026183"
    copy = shutil.copytree(files, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "litter").mkdir()
    assert rp.Folder(copy, ignore=lambda path: path == "litter/").digest == digest
    assert rp.Folder(copy).digest != digest
    (files / "a").write_text("other\n")
    assert rp.Folder(files).digest != digest


def test_a_path_in_a_tasks_data_is_never_taken_for_a_folder(files):
    with pytest.raises(ValueError, match=r"give an rp\.Folder"):
        Supplied(files=str(files))


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda path: path.symlink_to("../secret"), "is a link that leads out of"),
        (os.mkfifo, "is not a file"),
        (lambda path: shutil.rmtree(path.parent), "No such file"),
    ],
)
def test_a_folder_that_cannot_travel_is_refused_by_name(pool, model, files, spoil, why):
    spoil(files / "odd")
    with pytest.raises(rp.UsageError, match=why):
        play(pool, model.agent(), Supplied(files=rp.Folder(files)))


@pytest.mark.slow
def test_files_arrive_whole_and_travel_once(anywhere, model, files, monkeypatch):
    large, asked, read_part = random.Random(0).randbytes(PART_BYTES + 1), [], connection.read_part
    monkeypatch.setattr(connection, "read_part", lambda *a: asked.append(a[1]) or read_part(*a))
    for name in "bin", "empty":
        (files / name).mkdir()
    (files / "bin/run").write_text("#!/bin/sh\necho ran")
    (files / "bin/run").chmod(0o700)
    (files / "link").symlink_to(files / "a")
    (files / "naïve file").write_text("text\n")
    (files / "large").write_bytes(large)
    task, agent = Supplied(files=rp.Folder(files), line=LISTING), model.agent(**anywhere())
    for future in [anywhere.pool.submit(Quiz(), task, agent) for _ in range(3)]:
        trace = future.result(120)
        seen = trace.fields["seen"]
        assert seen.startswith("ran\nfirst\ntext\n") and "empty:\n" in seen
        assert hashlib.sha256(large).hexdigest() in seen
        assert trace.task["files"] == task.files.digest
    assert asked == [0, PART_BYTES]


@pytest.mark.slow
def test_files_that_have_changed_are_an_error_and_not_another_task(pool, model, files):
    (files / "a").write_text(str(files))
    task = Supplied(files=rp.Folder(files))
    assert task.files.digest
    (files / "a").write_text("changed")
    error = play(pool, model.agent(), task).error
    assert error.kind == "runtime" and "have changed" in error.message


@pytest.mark.slow
def test_a_named_run_waits_for_the_client_that_has_the_files(model, cluster, files):
    cluster.broker()
    task = Supplied(files=rp.Folder(files))
    with rp.Pool.connect(cluster.address, run="named") as pool:
        pool.submit(Quiz(), task, model.agent(), id="one")
        wait_until(lambda: pool.status()["queued"])
    cluster.node()
    with rp.Pool.connect(cluster.address) as other:
        wait_until(lambda: not (now := other.status())["queued"] and not now["in_flight"])
        assert not other.status()["finished"]
    with rp.Pool.connect(cluster.address, run="named") as pool:
        trace = pool.submit(Quiz(), task, model.agent(), id="one").result(60)
    assert trace.fields == {"seen": "first\n"}


def test_a_worker_need_not_have_the_folder_in_a_classs_default(tmp_path):
    class Built(Question):
        sandbox: rp.Sandbox | None = rp.Sandbox(build=rp.Folder(tmp_path / "on the client"))

    assert "on the client" in repr(Built.model_fields["sandbox"].get_default().build)
