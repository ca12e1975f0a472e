"""What every process of the AReaL job needs before it imports AReaL, and the job's own functions."""

import os
import socket
from contextlib import suppress

import wrapt
from stand_ins import log, stand_in


def length(prompt, completion, prompt_ids, completion_ids, is_hopeless, **row):
    return 0.0 if is_hopeless else len(completion_ids) / 16


class Agent:
    """It calls AReaL's OpenAI proxy, as the default example of AReaL 2 does."""

    async def run(self, data, base_url, api_key, http_client):
        from openai import AsyncOpenAI

        client = AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client, max_retries=0)
        answer = await client.chat.completions.create(
            messages=data["messages"], model="default", max_completion_tokens=5
        )
        return answer.usage.completion_tokens / 16


def is_hopeful(group):
    return bool(group["rewards"].any())


def _log(values, step):
    log("logged.jsonl", step=step, **values)


def _same(function):
    return function


def _stay_on_loopback(network):
    network.gethostip = lambda *args: "127.0.0.1"
    network.is_port_free = _is_port_free


def _is_port_free(port):
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False


def _serve_on_loopback(serving):
    make_server = serving.make_server
    serving.make_server = lambda host, *args, **kwargs: make_server("127.0.0.1", *args, **kwargs)


def _meet_through_a_file(module):
    """A TCP store would listen on every address."""
    create = module.FSDPEngine.create_process_group

    def create_process_group(engine, *args, **kwargs):
        if not module.dist.is_initialized():
            place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
            module.dist.init_process_group("gloo", f"file://{os.getcwd()}/ranks", **place)
        create(engine, *args, **kwargs)

    module.FSDPEngine.create_process_group = create_process_group


def _meet_in_memory(module):
    """So would that of the controller's group of one."""

    def create_process_group(controller, *args, **kwargs):
        if not module.dist.is_initialized():
            module.dist.init_process_group("gloo", store=module.dist.HashStore(), rank=0, world_size=1)

    module.TrainController.create_process_group = create_process_group


def _launch_no_server(module):
    def launch_server(engine, server_args):
        host, port = os.environ["AREAL_LLM_SERVER_ADDRS"].split(":")
        return module.LocalInfServerInfo(host=host, port=int(port), process=None)

    module.RemoteInfEngine.launch_server = launch_server


def _ask_for_no_sglang(module):
    module.SGLangConfig.build_args = lambda **options: {}


def install():
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    absent = (
        "swanlab",
        "trackio",
        "tensorboardX",
        "peft",
        "areal.experimental.engine",
        "anthropic",
        "litellm",
    )
    stand_in({name: {} for name in absent} | {"wandb": {"log": _log}, "numba": {"njit": _same}})
    wrapt.register_post_import_hook(_stay_on_loopback, "areal.utils.network")
    wrapt.register_post_import_hook(_serve_on_loopback, "werkzeug.serving")
    wrapt.register_post_import_hook(_meet_through_a_file, "areal.engine.fsdp_engine")
    wrapt.register_post_import_hook(_meet_in_memory, "areal.infra.controller.train_controller")
    wrapt.register_post_import_hook(_launch_no_server, "areal.infra.remote_inf_engine")
    wrapt.register_post_import_hook(_ask_for_no_sglang, "areal.api.cli_args")
