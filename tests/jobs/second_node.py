"""Joins the cluster as another node. `ray start` refuses to under the loopback settings."""

import os
import time

from ray._private.node import Node
from ray._private.parameter import RayParams

parameters = RayParams(
    gcs_address=os.environ["RAY_ADDRESS"],
    node_ip_address="127.0.0.1",
    num_cpus=1,
    num_gpus=0,
    resources={"TPU": 0},
    object_store_memory=100 * 2**20,
    min_worker_port=0,
    max_worker_port=0,
    dashboard_agent_listen_port=0,
    include_log_monitor=False,
)
node = Node(parameters, head=False)
print("joined", flush=True)
time.sleep(600)
