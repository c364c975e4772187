"""A broker's status as Prometheus metrics. Their names are public."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rollpool_protocol.status import PoolStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Each is the metric's name, the field of the status that holds it, and its help.
_POOL_GAUGES = [
    ("rollouts_queued", "queued", "Rollouts that wait for a worker."),
    ("rollouts_in_flight", "in_flight", "Rollouts on workers."),
    ("rollouts_unplaceable", "unplaceable", "Queued rollouts that no node suits."),
    ("demand_workers", "demand", "Workers that the present work calls for. Scale by this."),
    ("nodes", "nodes", "Connected supervisors."),
]
_POOL_COUNTERS = [
    ("rollouts_total", "finished", "Rollouts that have ended."),
    ("workers_lost_total", "workers_lost", "Workers that died, froze or were cut off."),
]
_WORKER_GAUGES = [
    ("worker_in_flight", "in_flight", "Rollouts on a worker."),
    ("worker_capacity", "capacity", "The most rollouts that a worker will take now."),
    ("worker_cpu_cores", "cpu", "CPU that a worker uses."),
    ("worker_memory_bytes", "memory_bytes", "Memory that a worker uses."),
    ("worker_loop_lag_seconds", "loop_lag_s", "How late a worker's event loop runs."),
]
_SERVER_GAUGES = [
    ("model_server_healthy", "healthy", "1 unless some worker is avoiding a model server."),
    ("model_server_in_flight", "in_flight", "Calls at a model server."),
    ("model_server_waiting", "waiting", "Calls that workers hold back from a model server."),
    ("model_server_latency_seconds", "latency_s", "How long a model server's recent calls took."),
]
_RUN_STAGES = ("queued", "in_flight", "parked", "unread")


def render(status: PoolStatus) -> bytes:
    return generate_latest(_Snapshot(status))


@dataclass
class _Snapshot:
    status: PoolStatus

    def collect(self) -> Iterator[Metric]:
        yield from _pool(self.status)
        yield from _workers(self.status)
        yield from _servers(self.status)
        yield _runs(self.status)
        yield from ProcessCollector(registry=None).collect()


def _pool(status: PoolStatus) -> Iterator[Metric]:
    for name, field, help in _POOL_GAUGES:
        yield GaugeMetricFamily(f"rollpool_{name}", help, getattr(status, field))
    for name, field, help in _POOL_COUNTERS:
        yield CounterMetricFamily(f"rollpool_{name}", help, getattr(status, field))
    yield GaugeMetricFamily("rollpool_workers", "Connected workers.", len(status.workers))


def _workers(status: PoolStatus) -> Iterator[Metric]:
    for name, field, help in _WORKER_GAUGES:
        family = GaugeMetricFamily(f"rollpool_{name}", help, labels=["host", "worker"])
        for worker in status.workers:
            family.add_metric([worker.host, worker.id], getattr(worker, field))
        yield family


def _servers(status: PoolStatus) -> Iterator[Metric]:
    for name, field, help in _SERVER_GAUGES:
        family = GaugeMetricFamily(f"rollpool_{name}", help, labels=["server"])
        for server in status.servers:
            family.add_metric([server.url], getattr(server, field))
        yield family


def _runs(status: PoolStatus) -> Metric:
    help = "A run's rollouts, by where they stand."
    family = GaugeMetricFamily("rollpool_run_rollouts", help, labels=["run", "stage"])
    for run in status.runs:
        for stage in _RUN_STAGES:
            family.add_metric([run.name, stage], getattr(run, stage))
    return family
