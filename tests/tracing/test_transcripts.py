"""Which rollouts' text is kept, where, and where it never goes."""

import asyncio
import json
import os
import socket
import stat

import openai
import pytest

import otel_rl_trace as rl
from otel_rl_trace.tracing.transcripts import keeper
from otel_rl_trace.tracing.transcripts.messages import MAX_CHARACTERS, messages_of
from otel_rl_trace.viewer.owner import is_ours
from support.common import eventually
from support.serving import Serving

SECRET = "zebra-crossing"
ASKED = [{"role": "user", "content": f"{SECRET}?"}]
CALL = {"index": 0, "id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
ANSWER = {"role": "assistant", "content": f"{SECRET}!", "tool_calls": [CALL]}
WHOLE = json.dumps({"choices": [{"index": 0, "message": ANSWER}]}).encode()
STREAM = b"data: %s\n\ndata: [DONE]\n\n" % json.dumps({"choices": [{"index": 0, "delta": ANSWER}]}).encode()


def kept(folder):
    rl.close_trace()
    files = folder.glob("transcripts/*.transcripts")
    return {
        each["rollout"]: each for file in files for each in map(json.loads, file.read_bytes().splitlines())
    }


def holding_the_secret(folder):
    return [file for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def rollout(uid, text=SECRET, **fields):
    sample = {"uid": uid, "task_name": "t"}
    with rl.trace_span(sample, "rollout", train_step=0, **{"elapsed_s": 0, "reward": 0.5} | fields):
        rl.trace_transcript(None, text)


def ask(how):
    with Serving({"/chat/completions": WHOLE if how == "whole" else STREAM}) as engine:
        request = {"model": "m", "messages": ASKED, "stream": how != "whole"}

        async def later():
            client = openai.AsyncOpenAI(base_url=engine.url, api_key="none")
            return [each async for each in await client.chat.completions.create(**request)]

        if how == "async":
            return asyncio.run(later())
        return list(openai.OpenAI(base_url=engine.url, api_key="none").chat.completions.create(**request))


def test_by_default_no_text_is_written_or_even_looked_at(configure, folder):
    class Untouchable:
        def __getattr__(self, name):
            pytest.fail("it was read")

    configure()
    rollout(1)
    rollout(2, [Untouchable()])
    for how in ("whole", "stream", "async"):
        ask(how)
    assert kept(folder) == {} and holding_the_secret(folder) == [] and list(folder.glob("*.jsonl"))


def test_those_worth_reading_are_kept_and_few_others(configure, folder):
    configure(transcripts=True)
    for uid in range(500):
        rollout(uid)
    rollout("best", reward=1)
    rollout("worst", reward=0)
    rollout("truncated", status="truncated")
    rollout("failed", status="failed")
    rollout("slowest", elapsed_s=99)
    found = kept(folder)
    for reason in ("best", "worst", "truncated", "failed", "slowest"):
        assert found[f"t:{reason}"]["kept_as"] == reason
    assert 10 < len(found) < 30


def test_a_batch_that_is_done_is_written_though_its_process_never_closes(configure, folder, monkeypatch):
    monkeypatch.setattr(keeper, "ROUND_S", 1e6)
    configure(transcripts=True)
    rollout(1)
    assert eventually(lambda: holding_the_secret(folder))


def test_so_is_one_that_has_no_reward_yet_while_the_next_has_begun(configure, folder, monkeypatch):
    monkeypatch.setattr(keeper, "ROUND_S", 1e6)
    monkeypatch.setattr(keeper, "SETTLED_S", 1e6)
    configure(transcripts=True)
    rollout(1, reward=None)
    with rl.trace_span({"uid": 2, "task_name": "t"}, "rollout"):
        assert eventually(lambda: holding_the_secret(folder))
    with rl.trace_span({"uid": 1, "task_name": "t"}, "judge", reward=0):
        pass
    assert kept(folder)["t:1"]["kept_as"] == "worst"


def test_one_that_is_still_open_at_the_end_is_kept(configure, folder):
    configure(transcripts=True)
    with rl.trace_span({"uid": 1, "task_name": "t"}, "rollout"):
        rl.trace_transcript({"uid": 1, "task_name": "t"}, ASKED)
        assert kept(folder)["t:1"]["kept_as"] == "unfinished"


@pytest.mark.parametrize("how", ["whole", "stream", "async"])
def test_a_call_through_the_openai_client(configure, folder, how):
    configure(transcripts=True)
    assert ask(how)
    (found,) = kept(folder).values()
    assert [tuple(each.values()) for each in found["messages"]] == [
        ("user", f"{SECRET}?"),
        ("assistant", f"{SECRET}!"),
        ("tool call", 'add({"a": 1})'),
    ]


def test_they_are_their_owners_and_go_nowhere_else(configure, folder, tmp_path, cli):
    with Serving({"/v1/traces": b"{}"}) as collector:
        configure(transcripts=True, otlp_endpoint=collector.url, otlp_protocol="http/protobuf")
        rollout(1, f"{SECRET}\x1b[2J\nsecond line")
        rl.close_trace()
    assert collector.bodies and not any(SECRET.encode() in body for body in collector.bodies)
    (file,) = holding_the_secret(folder)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    assert f"  {SECRET}\\x1b[2J\n  second line" in cli("show", "t:1", folder)
    copies = tmp_path / "copies"
    copies.mkdir()
    cli("compact", folder, "--to", copies / "archive", "--all")
    cli("export", folder, "--output", copies / "spans.csv")
    cli("view", folder, "--output", copies / "page.html")
    assert cli("show", "t:1", copies / "archive", "--json")["transcript"] is None
    assert holding_the_secret(copies) == [] and SECRET not in cli("report", folder)


def test_the_folder_stays_within_its_budget_and_keeps_the_latest(configure, folder):
    for uid in range(12):
        configure(transcripts=True, transcripts_max_mb=1)
        rollout(uid, "x" * 200_000)
        rl.close_trace()
    assert sum(file.stat().st_size for file in folder.glob("transcripts/*")) <= 2**20
    assert "t:11" in kept(folder) and len(kept(folder)) == 5


def test_long_text_loses_its_middle_and_odd_text_is_still_text():
    image = {"role": "user", "content": [{"type": "image_url", "image_url": "data:..."}, {"text": "\ud800"}]}
    first, second = messages_of([image, "a" + "-" * 10**7 + "z"])
    assert first.text == "<image_url>\n\\ud800"
    assert len(second.text) < MAX_CHARACTERS + 50 and second.text[0] + second.text[-1] == "az"


def test_the_viewer_tells_its_owners_connections_from_others(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        ends = client.getsockname(), server.getsockname()[1]
        assert is_ours(*ends)
        monkeypatch.setattr(os, "getuid", lambda: 54321)
        assert not is_ours(*ends)
