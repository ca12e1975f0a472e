import asyncio
import time

import msgspec
import pytest

import otel_rl_trace as rl
from otel_rl_trace.sampler import engines
from support.common import DATA, free_port
from support.serving import Serving


def sample(url, is_named=False):
    return msgspec.to_builtins(asyncio.run(engines.Engine(url, is_named=is_named).sample()))


def figures_of(answer):
    with Serving({"/metrics": answer}) as engine:
        found = sample(f"{engine.url}/v1")
    assert (found.pop("address"), found.pop("ip")) == (engine.address, "127.0.0.1")
    assert len(engine.asked) == 1 and set(engine.asked[0][1]) == {"Host", "Connection"}
    return found


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        (
            "vllm",
            {"kind": "vllm", "preemptions": 12, "kv_tokens": 1792, "finished": 145, "queue_s": 119.8772},
        ),
        ("llamacpp", {"kind": "llama.cpp", "running": 2, "waiting": 3, "progress": 45}),
        ("sglang", {"running": 62, "waiting": 12, "kv_usage": 0.91, "replicas": 2, "prefix_hits": 4e6}),
    ],
)
def test_each_engines_metrics(name, wanted):
    assert figures_of((DATA / f"engines/{name}-metrics.txt").read_bytes()).items() >= wanted.items()


def test_a_redirect_is_not_followed():
    def moved(handler):
        handler.status, handler.more_headers["Location"] = 307, "/elsewhere"
        yield b""

    assert figures_of(moved) == {"error": "status 307"}


def test_an_answer_without_end_is_cut_off():
    assert figures_of(lambda handler: iter(lambda: bytes(2**16), None)) == {"error": "too large"}


def test_an_answer_that_drips_is_given_up(monkeypatch):
    monkeypatch.setattr(engines, "TIME_LIMIT_S", 0.3)
    assert figures_of(lambda handler: iter(lambda: time.sleep(0.02) or b"#", None)) == {"error": "timeout"}


def test_what_is_no_engine_or_is_not_there_says_so():
    assert figures_of(b"up 1\n") == {"error": "no engine's metrics"}
    assert figures_of(b"vllm:num_requests_running many\n") == {"error": "damaged"}
    assert sample(f"http://127.0.0.1:{free_port()}")["error"] == "refused"


def test_a_public_address_is_asked_only_if_the_user_named_it(monkeypatch):
    private = ["127.0.0.1", "10.1.2.3", "172.16.0.9", "100.64.3.4", "::1", "fd00::7", "::ffff:10.0.0.1"]
    assert all(map(engines.is_private, private))
    assert not any(map(engines.is_private, ["93.184.216.34", "169.254.0.1", "2606:2800::1", "fe80::1"]))
    monkeypatch.setattr(engines, "is_private", lambda ip: False)
    with Serving({"/metrics": b"llamacpp:requests_deferred 1\n"}) as engine:
        assert sample(engine.url)["error"] == "not a private address" and not engine.asked
        assert sample(engine.url, is_named=True)["waiting"] == 1


@pytest.mark.parametrize("urls", ["http://user:secret@host:1", "ftp://host", "host:port", "http://"])
def test_a_bad_engine_url_is_refused(urls):
    with pytest.raises(ValueError, match="engine_urls") as refusal:
        rl.TraceConfig(engine_urls=urls)
    assert "secret" not in str(refusal.value)
