"""The commands of compose.yaml and of the Kubernetes manifests, in the Dockerfile's image.

Podman runs each container at its own address, on a bridge that leads nowhere. The model server
runs on this machine's files, since its image would need PyTorch.
"""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

import rollpool as rp
from support.containers import private_podman
from support.isolation import PATIENCE_S, ROOT, call, until
from support.processes import Cluster

TOOLS = ROOT / ".tools/validators/conda/bin"
HOME = "/srv/rollpool"


class Engine(Cluster):
    def __init__(self, folder):
        super().__init__(folder)
        self._addresses = (f"10.0.0.{n}" for n in range(2, 99))
        self._hosts = folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n")
        self._names = {}
        call("sh", "-ec", "ip link add lan type bridge; ip link set lan up")

    def run(self, name, command, env, volumes):
        """`volumes` are (name, path, whether read-only)."""
        address = next(self._addresses)
        with self._hosts.open("a") as hosts:
            hosts.write(f"{address} {name}\n")
        container = f"{name}-{address}"
        if name != "model":
            command = [
                *("podman", "run", f"--name={container}", "--network=host", "--cap-drop=ALL"),
                *("--security-opt=no-new-privileges", "--http-proxy=false", "--no-healthcheck"),
                *("--no-hosts", f"--volume={self._hosts}:/etc/hosts:ro"),
                *(f"--volume={volume}:{path}{':ro' * ro}" for volume, path, ro in volumes),
                *(f"--env={key}={value}" for key, value in env.items()),
                *("localhost/rollpool", *command),
            ]
        steps = [
            "echo; read plugged; ip link set lo up",
            f"ip addr add {address}/24 dev eth0; ip link set eth0 up",
            f"exec {shlex.join(command)}",
        ]
        process = self.start(
            ["unshare", "--net", "sh", "-ec", "\n".join(steps)], stdin=subprocess.PIPE
        )
        self._names[process] = None if name == "model" else container
        process.stdout.readline()
        cable = f"veth{process.pid}"
        call("ip", "link", "add", cable, "type", "veth", "peer", "eth0", "netns", process.pid)
        call("ip", "link", "set", cable, "master", "lan", "up")
        print(file=process.stdin, flush=True)
        return process

    def exec(self, container, *command):
        assert container.poll() is None, self.log.read_text()
        enter = ["nsenter", f"--target={container.pid}", "--net"]
        enter += ["podman", "exec", name] if (name := self._names[container]) else []
        return subprocess.run([*enter, *command], capture_output=True, text=True)

    def healthy(self, container, *check):
        until(lambda: self.exec(container, *check).returncode == 0, check)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with private_podman(os.environ["IMAGE_STORE"]) as env:
        os.environ.update(env)
        engine = Engine(tmp_path_factory.mktemp("engine"))
        yield engine
        engine.close()
        call("podman", "rm", "--all", "--force", "--time=0")
    print(engine.log.read_text())


@pytest.fixture(scope="module")
def compose(engine):
    config = call(TOOLS / "docker-compose", "--profile=job", "config", "--format=json", cwd=ROOT)
    services, containers = json.loads(config)["services"], {}

    def up(name, scale=1):
        service = services[name]
        for other, need in service.get("depends_on", {}).items():
            for container in containers.get(other) or up(other):
                if need["condition"] == "service_healthy":
                    engine.healthy(container, *services[other]["healthcheck"]["test"][1:])
                else:
                    assert container.wait(PATIENCE_S) == 0
        volumes = [
            (v["source"], v["target"], v.get("read_only", False)) for v in service["volumes"]
        ]
        env = service.get("environment", {})
        containers[name] = [
            engine.run(name, service["command"], env, volumes) for _ in range(scale)
        ]
        return containers[name]

    return up


def test_a_job_runs_on_scaled_workers(engine, compose):
    [model] = compose("model")
    workers = compose("worker", scale=2)
    [job] = compose("job")
    assert job.wait(PATIENCE_S) == 0
    runs = Path(call("podman", "volume", "inspect", "--format={{.Mountpoint}}", "runs"))
    traces = list(rp.read_traces(next(runs.iterdir())))
    assert [trace.status for trace in traces] == ["ok", "ok"]
    assert all(trace.usage.completion_tokens for trace in traces)
    seen = engine.exec(workers[0], "sh", "-c", f"id -u; find {HOME} -type f").stdout
    assert seen.split() == ["10001", f"{HOME}/worker-key/worker.key"]
    for container in (model, *workers):
        container.terminate()
    assert [worker.wait(PATIENCE_S) for worker in workers] == [0, 0]


def test_pods_answer_their_probes_and_the_autoscaler(engine, compose):
    assert compose("keys")[0].wait(PATIENCE_S) == 0  # A second `up` leaves the keys alone.
    token, pods = "0123456789abcdef", {}
    for item in yaml.safe_load_all(
        call(TOOLS / "kubectl", "kustomize", ROOT / "deploy/kubernetes")
    ):
        if "template" in item["spec"]:
            [spec] = item["spec"]["template"]["spec"]["containers"]
            env = {variable["name"]: variable.get("value", token) for variable in spec["env"]}
            volumes = [
                (
                    Path(m["mountPath"]).name if m["name"] == "key" else "claim",
                    m["mountPath"],
                    False,
                )
                for m in spec["volumeMounts"]
            ]
            name = item["metadata"]["name"]
            pods[name] = engine.run(name, spec["args"], env, volumes), spec
    broker, _ = pods["rollpool-broker"]
    curl = ["curl", "-fsS", "--noproxy", "*"]
    for name, (_, spec) in pods.items():
        ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            get = spec[probe]["httpGet"]
            engine.healthy(broker, *curl, f"http://{name}:{ports[get['port']]}{get['path']}")

    scrape = [*curl, "http://rollpool-broker:8080/metrics"]
    assert "401" in engine.exec(broker, *scrape).stderr
    scrape += ["-H", f"Authorization: Bearer {token}"]
    expected = {"rollpool_workers 4.0", "rollpool_demand_workers 0.0"}
    until(lambda: expected <= set(engine.exec(broker, *scrape).stdout.splitlines()), expected)
