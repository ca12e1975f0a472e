"""Stands in for vLLM's server and its NCCL transfer, behind TRL's own client."""

from contextlib import contextmanager
from types import SimpleNamespace

from stand_in_engine import Engine, completion

requests = []


def completions(body):
    choices = []
    for prompt in body["prompt"]:
        for number in range(body["n"]):
            tokens, is_cut = completion(prompt, body["max_tokens"], number)
            tokens = [3 + token % 5 for token in tokens]
            if not is_cut:
                tokens[-1] = 1
            logprobs = {
                "tokens": [f"token_id:{token}" for token in tokens],
                "token_logprobs": [-2.0] * len(tokens),
                "top_logprobs": [{f"token_id:{token}": -2.0} for token in tokens],
            }
            choices.append({"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs})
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
