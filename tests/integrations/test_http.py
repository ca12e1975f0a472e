"""`traceparent` on real requests. The frameworks' tests cover httpx."""

import asyncio
import sys

import aiohttp
import pytest
import requests

import otel_rl_trace as rl
from support.common import ROOT

sys.path.append(str(ROOT / "tests" / "jobs"))
from stand_in_engine import Engine


def with_requests(url, headers):
    requests.get(url, headers=headers, timeout=30)


def with_aiohttp(url, headers):
    async def get():
        async with aiohttp.ClientSession() as session, session.get(url, headers=headers):
            pass

    asyncio.run(get())


@pytest.mark.parametrize("get", [with_requests, with_aiohttp])
def test_only_an_engines_requests_get_the_header_and_the_jobs_own_stays(configure, get):
    configure()
    headers = {}
    with Engine() as engine, rl.trace_span({"uid": 1}, "rollout"):
        url = f"{engine.url}/health"
        get(url, headers)
        with rl.trace_span(None, "generate", role="generation"):
            with rl.trace_span(None, "attempt"):
                get(url, headers)
                expected = rl.inject_context()["traceparent"]
            get(url, {"Traceparent": "theirs"})
            with rl.trace_span(None, "search", role="tool"):
                get(url, headers)
    assert [request["traceparent"] for request in engine.requests] == [None, expected, "theirs", None]
    assert headers == {}
