"""What JAX makes of a launcher's environment. It is never left to look for a cluster by itself."""

import importlib.machinery
import os
import sys
import types

import jax
import pytest
from jax._src.clusters import ClusterEnv

import budget
import tpu
from examples.two_workers import free_address
from tests.processes import run
from tpu.backends.jax import connection

EIGHT = "0,1,2,3,4,5,6,7"
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "127.0.0.1",
    "SLURM_NTASKS": "1",
    "SLURM_PROCID": "0",
    "SLURM_NODEID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_TASKS_PER_NODE": "1",
    "SLURM_GPUS_ON_NODE": "8",
    "CUDA_VISIBLE_DEVICES": EIGHT,
}


@pytest.fixture
def joins(monkeypatch):
    """Connects in an environment, and returns the arguments of each attempt to join a cluster."""

    def connect(environment, fault=None, **options):
        def initialize(**arguments):
            attempts.append(arguments)
            if fault:
                raise fault

        monkeypatch.setattr(jax.distributed, "initialize", initialize)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        tpu.connect(**options)
        return attempts

    attempts = []
    for name in [one for one in os.environ if one.startswith(("TPU_", "SLURM_", "KUBERNETES_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(connection, "_connected", None)
    return connect


@pytest.mark.parametrize(
    ("tasks", "place", "more", "expected"),
    [
        ("1(x4)", (3, 0), {}, []),
        ("8(x2)", (1, 5), {}, [5]),
        ("4(x2),2", (1, 1), {}, [2, 3]),
        ("4(x2),2", (2, 1), {}, [4, 5, 6, 7]),
        ("2", (0, 1), {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, []),
        ("2", (0, 1), {"SLURM_GPUS_PER_TASK": "8"}, []),
        ("8", (0, 5), {"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": "1"}, []),
        ("8", (0, 5), {"CUDA_VISIBLE_DEVICES": ""}, [5]),
        (
            "1",
            (0, 0),
            {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "3"},
            [6, 7],
        ),
    ],
)
def test_a_task_takes_the_gpus_that_it_was_given(joins, tasks, place, more, expected):
    own = {"SLURM_NODEID": str(place[0]), "SLURM_LOCALID": str(place[1])}
    environment = SLURM | own | {"SLURM_STEP_TASKS_PER_NODE": tasks} | more
    [attempt] = joins(environment, strategy="multi_worker")
    asked = attempt["local_device_ids"]
    *_, found = ClusterEnv.auto_detect_unset_distributed_params(None, None, None, asked, "slurm", 1)
    assert found == expected


def test_the_users_own_choice_of_gpus_is_left_to_jax(joins):
    environment = SLURM | {"JAX_LOCAL_DEVICE_IDS": "3"}
    assert joins(environment, strategy="multi_worker") == [{"local_device_ids": None}]


def test_one_task_for_each_host_really_joins_with_every_gpu_in_sight():
    script = """if True:
        import functools, jax, tpu
        join = functools.partial(jax.distributed.initialize, cluster_detection_method="slurm")
        jax.distributed.initialize = join
        tpu.connect("multi_worker")
        in_sight = jax.config.read("jax_cuda_visible_devices")
        print("joined:", jax.distributed.is_initialized(), in_sight)
    """
    address = dict.fromkeys(
        ["JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"], free_address()
    )
    status, log = run("-c", script, env=SLURM | address | {"JAX_PLATFORMS": "cpu"})
    assert status == 0 and "joined: True all" in log, log


@pytest.mark.parametrize(
    ("environment", "is_a_pod"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local", "TPU_WORKER_HOSTNAMES": "localhost"}, False),  # Kaggle
        ({"TPU_SKIP_MDS_QUERY": "1"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_PROCESS_BOUNDS": "1,1,1"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "true"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
        ({}, True),
    ],
)
def test_a_tpu_of_one_host_needs_no_cluster(joins, monkeypatch, environment, is_a_pod):
    library = types.ModuleType("libtpu")
    library.__spec__ = importlib.machinery.ModuleSpec("libtpu", None)
    jax.devices()  # Before JAX could take that for the real one.
    monkeypatch.setitem(sys.modules, "libtpu", library)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert len(joins(environment, tpu="local")) == is_a_pod


@pytest.mark.parametrize("fault", [ValueError("coordinator_address"), ConnectionError("metadata")])
def test_a_cluster_that_is_not_found_is_one_message_with_the_cure(joins, monkeypatch, fault):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(budget.UsageError, match=rf"{fault}.*pip install 'jax\[k8s\]'"):
        joins({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, fault, strategy="multi_worker")
