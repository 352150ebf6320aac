"""A TensorFlow cluster of local processes that communicate over the loopback interface."""

import contextlib
import multiprocessing
import os
import socket
from collections.abc import Callable

import tensorflow as tf

import tf_sparse_ops  # noqa: F401  Registers the ops, which every server needs.


def find_free_addresses(count: int) -> list[str]:
    """Returns `count` loopback addresses with distinct, currently unused ports."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in sockets]


class LocalCluster:
    """A context manager that starts the servers on entry and kills them on exit."""

    def __init__(self, workers: int, parameter_servers: int) -> None:
        addresses = find_free_addresses(workers + parameter_servers)
        self.jobs = {"worker": addresses[:workers], "ps": addresses[workers:]}
        self._processes: dict[tuple[str, int], multiprocessing.process.BaseProcess] = {}

    def __enter__(self) -> "LocalCluster":
        # Lets the coordinator survive a worker failure, as ParameterServerStrategy's guide says.
        os.environ["GRPC_FAIL_FAST"] = "use_caller"
        for job, addresses in self.jobs.items():
            for index in range(len(addresses)):
                self.start_server(job, index)
        return self

    def __exit__(self, *_: object) -> None:
        for job, index in list(self._processes):
            self.kill_server(job, index)

    def start_server(self, job: str, index: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tf_sparse_ops"])  # One import serves all processes.
        process = context.Process(target=_run_server, args=(self.jobs, job, index))
        self._processes[job, index] = process
        process.start()

    def kill_server(self, job: str, index: int) -> None:
        process = self._processes.pop((job, index))
        process.kill()
        process.join()

    def make_strategy(self, partitioner: Callable[..., list[int]]) -> tf.distribute.Strategy:
        spec = tf.train.ClusterSpec(self.jobs)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc")
        return tf.distribute.ParameterServerStrategy(resolver, partitioner)


def _run_server(jobs: dict[str, list[str]], job: str, index: int) -> None:
    """Runs a server until the parent process exits, even if the parent is killed."""
    _server = tf.distribute.Server(jobs, job, index, protocol="grpc")
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(0)
