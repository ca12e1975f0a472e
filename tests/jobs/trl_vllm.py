"""Stands in for vLLM's server and its NCCL transfer, behind TRL's own client."""

from contextlib import contextmanager
from types import SimpleNamespace

from stand_in_engine import Engine, completion

requests = []


def choice(prompt, tokens, logprobs):
    names = [f"token_id:{token}" for token in tokens]
    top = [{name: logprob} for name, logprob in zip(names, logprobs, strict=True)]
    described = {"tokens": names, "token_logprobs": logprobs, "top_logprobs": top}
    return {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": described}


def completions(body):
    choices = []
    for prompt in body["prompt"]:
        for number in range(body["n"]):
            tokens, is_cut = completion(prompt, body["max_tokens"], number)
            tokens = [3 + token % 5 for token in tokens]
            if not is_cut:
                tokens[-1] = 1
            choices.append(choice(prompt, tokens, [-2.0] * len(tokens)))
    return {"choices": choices}


@contextmanager
def server():
    from trl.generation import vllm_client, vllm_generation

    vllm_client.is_vllm_available = vllm_generation.is_vllm_available = lambda: True
    vllm_client.VLLMClient.init_communicator = lambda self, device: None
    vllm_client.NCCLTrainerSendWeightsArgs = dict
    vllm_client.NCCLWeightTransferEngine = SimpleNamespace(
        trainer_send_weights=lambda iterator, trainer_args: list(iterator)
    )
    model = {"logprobs_mode": "processed_logprobs", "max_model_len": 512}
    routes = {
        "/server_info": lambda body: {"vllm_config": {"model_config": model}},
        "/v1/models": lambda body: {"data": [{"id": "tiny"}]},
        "/v1/completions": completions,
    }
    with Engine(routes) as engine:
        yield engine.url
    requests.extend(engine.requests)


def one_completion(body):
    (only,) = completions(body | {"prompt": [[*body["prompt"], body["seed"]]]})["choices"]
    return {"choices": [only | {"finish_reason": "stop", "stop_reason": None}]}


@contextmanager
def server_for_the_asynchronous_trainer():
    """Its attention needs a GPU too, so plain causal attention stands in."""
    import torch
    from trl.generation import weight_transfer
    from trl.trainer import async_grpo_trainer

    def attention(module, query, key, value, *args, **kwargs):
        attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended.transpose(1, 2), None

    async_grpo_trainer.tree_attention = attention
    client = weight_transfer.WeightTransferClient
    weight_transfer.is_vllm_available = lambda: True
    weight_transfer.NCCLTrainerSendWeightsArgs = dict
    weight_transfer.NCCLWeightTransferEngine = SimpleNamespace(
        trainer_init=lambda info: object(), trainer_send_weights=lambda iterator, trainer_args: list(iterator)
    )
    weight_transfer.get_ip, weight_transfer.get_open_port = lambda: "127.0.0.1", lambda: 0
    client.destroy = lambda self: None
    async_grpo_trainer.get_peak_flops_per_device = lambda *args: None
    model = {"logprobs_mode": "processed_logprobs", "max_model_len": 512, "dtype": "torch.float32"}
    routes = {
        "/server_info": lambda body: {"vllm_config": {"model_config": model}},
        "/v1/models": lambda body: {"data": [{"id": "tiny", "max_model_len": 512}]},
        "/v1/completions": one_completion,
        "/get_world_size": lambda body: {"world_size": 1},
    }
    with Engine(routes) as engine:
        yield engine.url
