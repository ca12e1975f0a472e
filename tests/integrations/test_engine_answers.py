"""What a span learns from an engine's answer, through each HTTP client and through `openai`."""

import asyncio
import gzip
import json
import threading

import aiohttp
import httpx
import openai
import pytest
import requests

import otel_rl_trace as rl
from support.common import DATA, ends, name_of
from support.serving import Serving

PATH = "/v1/chat/completions"
VLLM = (DATA / "engines/vllm-response.json").read_bytes()
LLAMA = (DATA / "engines/llamacpp-response.json").read_bytes()
SGLANG = {
    "finish_reason": {"type": "length", "length": 8},
    "prompt_tokens": 31,
    "completion_tokens": 8,
    "cached_tokens": 16,
    "num_retractions": 1,
    "queue_time": 0.5,
    "forward_entry_time": 100.0,
    "prefill_finished_time": 100.25,
    "request_finished_ts": 102.25,
}
EVENTS = [
    {"choices": [{"index": 0, "delta": {"content": '"usage": {"prompt_tokens": 5}'}, "finish_reason": None}]},
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop", "stop_reason": None}]},
    {"choices": [], "usage": {"prompt_tokens": 31, "completion_tokens": 8}},
]
STREAM = b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in EVENTS) + b"data: [DONE]\n\n"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}


def by_requests(url, on_piece):
    return b"".join(map(on_piece, requests.post(url, stream=True).iter_content(None)))


def by_httpx(url, on_piece):
    with httpx.stream("POST", url) as response:
        return b"".join(map(on_piece, response.iter_bytes()))


async def by_async_httpx(url, on_piece):
    async with httpx.AsyncClient() as client, client.stream("POST", url) as response:
        return b"".join([on_piece(piece) async for piece in response.aiter_bytes()])


async def by_aiohttp(url, on_piece):
    async with aiohttp.ClientSession() as session, session.post(url) as response:
        return b"".join([on_piece(piece) async for piece in response.content.iter_any()])


async def whole_by_aiohttp(url, on_piece):
    async with aiohttp.ClientSession() as session, session.post(url) as response:
        return await response.read()


def whole_by_requests(url, on_piece):
    return requests.post(url).content


def whole_by_httpx(url, on_piece):
    return httpx.post(url).content


STREAMING = [by_httpx, by_async_httpx, by_aiohttp]
CLIENTS = [by_requests, *STREAMING, whole_by_aiohttp, whole_by_requests, whole_by_httpx]


def call(client, url, on_piece=bytes):
    result = client(url, on_piece)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


@pytest.fixture
def attrs(configure, folder):
    configure(sample_engines=False)

    def attrs(name="generate"):
        rl.close_trace()
        return [line["otel"].get("attrs", {}) for line in ends(folder) if name_of(line) == name]

    yield attrs
    assert not rl.trace_stats()["faults"]


def generated(attrs, answer, client=whole_by_requests, times=1):
    with Serving({PATH: answer}) as engine, rl.trace_span({"uid": 1}, "generate"):
        bodies = [call(client, engine.url + PATH) for _ in range(times)]
    (found,) = attrs()
    assert (found.pop("server.address"), found.pop("server.port")) == ("127.0.0.1", engine.port)
    return (
        bodies[0],
        {key.rpartition(".")[2]: value for key, value in found.items() if "cache" not in key},
        found,
    )


@pytest.mark.parametrize("client", CLIENTS)
def test_the_job_gets_the_whole_answer_and_its_span_vllms_figures(attrs, client):
    body, found, _ = generated(attrs, VLLM, client)
    assert body == VLLM
    assert found == {
        "kind": "vllm",
        "requests": 1,
        "input_tokens": 31,
        "output_tokens": 8,
        "finish_reasons": ["length"],
        "time_in_queue": 0.000052,
        "time_in_model_prefill": 0.284255,
        "time_in_model_decode": 0.697596,
    }


def test_llama_cpps_figures(attrs):
    _, found, whole = generated(attrs, LLAMA)
    assert (found["kind"], found["time_in_model_prefill"], found["time_in_queue"]) == (
        "llama.cpp",
        8.130614,
        0,
    )
    assert whole["gen_ai.usage.cache_read.input_tokens"] == 0


def test_sglangs_figures_add_up_over_the_requests_of_one_span(attrs):
    _, found, whole = generated(attrs, json.dumps({"text": "}", "meta_info": SGLANG}).encode(), times=2)
    times = [found[f"time_in_{name}"] for name in ("queue", "model_prefill", "model_decode")]
    assert (times, found["requests"], found["preemptions"], found["output_tokens"]) == ([1, 0.5, 4], 2, 2, 16)
    assert whole["gen_ai.usage.cache_read.input_tokens"] == 32


@pytest.mark.parametrize("client", [whole_by_aiohttp, whole_by_requests, whole_by_httpx])
def test_an_answer_that_is_compressed(attrs, client):
    def answer(handler):
        handler.more_headers["Content-Encoding"] = "gzip"
        yield gzip.compress(VLLM)

    assert generated(attrs, answer, client)[1]["output_tokens"] == 8


@pytest.mark.parametrize("client", STREAMING)
def test_each_piece_of_a_stream_reaches_the_job_before_the_next_is_sent(attrs, client):
    arrived = threading.Semaphore(0)

    def answer(handler):
        for start in range(0, len(STREAM), 37):
            yield STREAM[start : start + 37]
            assert arrived.acquire(timeout=10)

    with Serving({PATH: answer}) as engine, rl.trace_span({"uid": 1}, "generate"):
        assert call(client, engine.url + PATH, lambda piece: arrived.release() or piece) == STREAM
    (found,) = attrs()
    assert (found["gen_ai.usage.input_tokens"], found["gen_ai.response.finish_reasons"]) == (31, ["stop"])
    assert found["rl.engine.kind"] == "vllm"


@pytest.mark.parametrize(
    "answer", [b"<html>}", b'{"usage": "none"}', b"[]", b"[" * 100_000 + b"]", b"\xff{}"], ids=len
)
def test_an_odd_answer_reaches_the_job_and_gives_no_figures(attrs, answer):
    assert generated(attrs, answer)[:2] == (answer, {"requests": 1} if answer[:1] in b"[{" else {})


@pytest.mark.parametrize("name", ["judge", "tool.search"])
def test_a_judges_or_a_tools_call_is_not_looked_at(attrs, name):
    with Serving({PATH: VLLM}) as engine, rl.trace_span({"uid": 1}, "generate"), rl.trace_span(None, name):
        requests.post(engine.url + PATH)
        openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none").chat.completions.create(**HELLO)
    assert attrs(name) == [{}] and attrs() == [{}]


def test_each_conversation_of_a_plain_openai_script_is_a_rollout(attrs, folder):
    with Serving({PATH: VLLM}) as engine:
        chat = openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none").chat.completions
        messages = list(HELLO["messages"])
        for _ in range(2):
            answer = chat.create(model="m", messages=messages).choices[0].message
            messages += [
                {"role": "assistant", "content": answer.content},
                {"role": "user", "content": "more"},
            ]
        chat.create(**HELLO)
    assert [each["gen_ai.usage.output_tokens"] for each in attrs()] == [8, 8, 8]
    first, second, third = (line["uid"] for line in ends(folder))
    assert first == second != third


def test_a_span_that_is_the_generation_already_gets_the_figures_and_no_child(attrs):
    with Serving({PATH: VLLM}) as engine, rl.trace_span({"uid": 1}, "llm_call", input_tokens=31):
        openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none").chat.completions.create(**HELLO)
    assert attrs("llm_call")[0]["gen_ai.usage.input_tokens"] == 31 and attrs() == []


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_streamed_calls_span_lasts_until_its_stream_is_closed(attrs, folder, is_async, is_read):
    def plainly(url):
        with openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
            **HELLO, stream=True
        ) as stream:
            assert ends(folder) == []
            return list(stream) if is_read else [], len(ends(folder))

    async def awaited(url):
        client = openai.AsyncOpenAI(base_url=url, api_key="none")
        async with client, await client.chat.completions.create(**HELLO, stream=True) as stream:
            assert ends(folder) == []
            return [each async for each in stream] if is_read else [], len(ends(folder))

    rl.configure_trace(
        rl.TraceConfig(
            enabled=True, output_dir=folder, min_free_mb=0, write_mode="direct", sample_engines=False
        )
    )
    with Serving({PATH: STREAM}) as engine:
        url = f"{engine.url}/v1"
        chunks, ended = asyncio.run(awaited(url)) if is_async else plainly(url)
    assert (len(chunks), ended) == ((3, 1) if is_read else (0, 0))
    assert [each.get("gen_ai.usage.output_tokens") for each in attrs()] == [8 if is_read else None]


def test_a_call_that_fails_raises_as_ever_and_is_an_error(attrs, folder):
    with Serving({}) as engine, pytest.raises(openai.NotFoundError):
        openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none").chat.completions.create(**HELLO)
    assert attrs()[0]["error.type"] == "NotFoundError"


def test_requests_that_the_openai_client_sends_again_are_counted(configure, folder):
    def busy_twice(handler):
        is_busy = len(engine.asked) < 3
        handler.status = 503 if is_busy else 200
        handler.more_headers = {"retry-after-ms": "1"}
        yield b'{"error": {"message": "busy"}}' if is_busy else b'{"id": "1", "choices": []}'

    configure(sample_engines=False)
    with Serving({"/chat/completions": busy_twice}) as engine:
        openai.OpenAI(base_url=engine.url, api_key="none").chat.completions.create(**HELLO)
    rl.close_trace()
    (span,) = ends(folder)
    assert [span["otel"]["attrs"][f"rl.engine.{key}"] for key in ("sent", "requests")] == [3, 1]
