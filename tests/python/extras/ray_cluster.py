"""A Ray cluster of two nodes, which speaks to nothing but this machine's loopback."""

import ipaddress
import os
import shutil
import socket
import sys
import tempfile
from contextlib import contextmanager, suppress
from unittest import mock

import psutil

LOOPBACK = "127.0.0.1"
CORES = 2  # Of each node, as far as Ray knows.


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def two_nodes(**runtime_env):
    # The path of a socket must be short, which pytest's folders are not.
    home = tempfile.mkdtemp(prefix="ray")
    settings = {
        "HOME": home,  # For the cluster's token.
        "RAY_TMPDIR": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this is what keeps Ray from finding and using the outward address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with mock.patch.dict(os.environ, settings):
        import ray
        from ray.cluster_utils import Cluster

        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported too early"
        node = {"num_cpus": CORES, "node_ip_address": LOOPBACK}
        cluster = Cluster()
        try:
            # Even when it and usage reports are off, the dashboard's process starts, asks the
            # clouds' metadata addresses where it runs, and tells Ray's makers that reports are off.
            with mock.patch.object(ray._private.node.Node, "start_api_server"):
                cluster.add_node(**node, include_dashboard=False, no_monitor=True)
            cluster.add_node(**node)
            ray.init(cluster.address, _node_ip_address=LOOPBACK, runtime_env=runtime_env)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            shutil.rmtree(home)


def descendants(words=""):
    """The processes that this one has started, directly or not, with `words` in their command."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if words in " ".join(process.cmdline()) else []
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def outward_sockets():
    """The addresses beyond loopback that the cluster listens on, or is connected to."""
    hosts = set()
    for process in descendants():
        with suppress(psutil.NoSuchProcess):
            hosts |= {
                end.ip
                for each in process.net_connections()
                for end in (each.laddr, each.raddr)
                if end
            }
    return {
        host for host in hosts if not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    }


def keep_replicas_on_loopback():
    """Run in each worker. A replica of Ray Serve listens on all addresses, and has no setting."""
    from ray.serve._private import replica

    listen = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: listen(server, f"{LOOPBACK}:0")
