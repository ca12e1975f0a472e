"""Real engines, on loopback."""

import os
import subprocess
from contextlib import contextmanager

import psutil

from support.common import ROOT, eventually, free_port
from support.programs import environment_python, fetch, running

VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_USE_AOT_COMPILE": "0",
}


@contextmanager
def _serving(command, env, timeout_s):
    port = free_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running(
        [*map(str, command), "--host", "127.0.0.1", "--port", str(port)], env=env, **quiet
    ) as process:
        process.address = f"127.0.0.1:{port}"
        process.url = f"http://{process.address}"
        eventually(lambda: process.poll() is not None or fetch(f"{process.url}/v1/models"), timeout_s)
        assert process.poll() is None
        children = psutil.Process(process.pid).children(recursive=True)
        try:
            yield process
        finally:
            for child in children:
                if child.is_running():
                    child.kill()


def llama(slots, *flags):
    environment_python("llama")
    command = [
        ROOT / ".tools/llama-cpp/bin/llama-server",
        "-m",
        ROOT / ".tools/llama/smollm.gguf",
        "-np",
        slots,
    ]
    return _serving(
        [*command, "-c", 1024 * slots, "-t", 1, "--metrics", "--offline", "--no-webui", *flags], None, 60
    )


def vllm(*flags):
    command = [
        environment_python("vllm"),
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        ROOT / ".tools/smollm",
    ]
    command += ["--served-model-name", "m", "--dtype", "float32", "--enforce-eager", "--max-model-len", 512]
    return _serving([*command, *flags], os.environ | VLLM_VARIABLES, 400)
