"""Rollouts against any OpenAI endpoint. Only the steps and the rollouts have spans of the job's own."""

import argparse
import asyncio
import contextlib
import json

import httpx2
import openai

import otel_rl_trace as rl

parser = argparse.ArgumentParser()
parser.add_argument("url")
for name, default in {
    "steps": 2,
    "rollouts": 8,
    "turns": 1,
    "tokens": 16,
    "words": 4,
    "connections": 100,
}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--body", type=json.loads, default={})
parser.add_argument("--goes-on", action="store_true", help="after a call that failed")
options = parser.parse_args()


async def rollout(client, uid):
    messages = [{"role": "user", "content": f"{uid}. Go on: " + "one two three " * options.words}]
    with rl.trace_span({"uid": uid}, "rollout"):
        for _ in range(options.turns):
            with contextlib.suppress(*[openai.APIError] * options.goes_on):
                answer = await client.chat.completions.create(
                    model="m",
                    messages=messages,
                    max_tokens=options.tokens,
                    extra_body={"ignore_eos": True} | options.body,
                )
                messages.append({"role": "assistant", "content": answer.choices[0].message.content})
                messages.append({"role": "user", "content": "More."})


async def train():
    connections = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=options.connections), timeout=600)
    client = openai.AsyncOpenAI(
        base_url=f"{options.url}/v1", api_key="none", max_retries=0, http_client=connections
    )
    for step in range(options.steps):
        with rl.trace_step(step):
            uids = range(step * options.rollouts, (step + 1) * options.rollouts)
            await asyncio.gather(*(rollout(client, uid) for uid in uids))
        print(step, flush=True)


asyncio.run(train())
