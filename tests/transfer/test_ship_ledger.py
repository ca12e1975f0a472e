"""What `ship` remembers, and for whom."""

import os
from hashlib import blake2b

import pytest

from support.otlp import Reply, both_protocols
from support.scripted import Script, grpo_step

SPANS = 1200  # three batches


@pytest.fixture
def ship(cli, receiver, folder):
    script = Script(folder)
    process = script.process(until=50, closes=True)
    grpo_step(process, process, 0, 0, groups=25)
    script.write()

    def ship(headers="", *flags, protocol="http/protobuf", query="", code=0):
        os.environ["OTEL_EXPORTER_OTLP_HEADERS"] = headers
        endpoint = receiver.endpoints[protocol] + query
        return cli(
            "ship", folder, "--endpoint", endpoint, "--protocol", protocol, "--json", *flags, code=code
        )

    return ship


def outcome(result):
    return result["sent"], result["headers_changed"]


@both_protocols
def test_each_tenant_gets_everything_once(ship, protocol):
    tenants = ["X-Scope-OrgID=a", "X-Scope-OrgID=b", ""]
    results = [outcome(ship(tenant, protocol=protocol)) for tenant in tenants * 2]
    assert results == [(SPANS, False)] * 3 + [(0, False)] * 3


def test_a_tenant_may_be_in_the_query(ship):
    assert [ship(query=f"?project={name}")["sent"] for name in "aba"] == [SPANS, SPANS, 0]


def test_a_new_token_resumes_and_says_so_and_no_token_is_stored(ship, receiver, folder):
    receiver.replies = [Reply(), Reply(401)]
    assert outcome(ship("x-scope-orgid=a,authorization=hunter2", code=1)) == (512, False)
    rotated = "authorization=hunter3,x-scope-orgid=a"
    assert [outcome(ship(rotated)), outcome(ship(rotated))] == [(SPANS - 512, True), (0, False)]
    (ledger,) = folder.glob(".shipped*")
    assert "hunter" not in ledger.name + ledger.read_text() and len(receiver.spans) == SPANS


def test_a_tenant_that_only_its_key_names_is_told_how_to_get_the_spans(ship, cli, receiver, folder, tmp_path):
    ship("x-api-key=one")
    os.environ["OTEL_EXPORTER_OTLP_HEADERS"] = "x-api-key=two"
    said = " ".join(cli("ship", folder, "--endpoint", receiver.url).split())
    assert "Left out 1,200 spans" in said and "For another tenant, give --state a new file" in said
    assert ship("x-api-key=two", "--state", tmp_path / "two")["sent"] == SPANS


@pytest.mark.parametrize("headers", ["", "x-scope-orgid=a"])
def test_a_ledger_without_notes_is_honoured_for_the_first_tenant(ship, receiver, folder, tmp_path, headers):
    ship("", "--state", tmp_path / "elsewhere")
    key = f"{receiver.url}/v1/traces (http/protobuf) False"
    ledger = folder / f".shipped-{blake2b(key.encode(), digest_size=6).hexdigest()}"
    ledger.write_text("\n".join(["shift_s=0", *(span.span for span in receiver.spans[:1000])]))
    assert outcome(ship(headers)) == (SPANS - 1000, bool(headers))
    assert [outcome(ship("x-scope-orgid=b")), outcome(ship(headers))] == [(SPANS, False), (0, False)]


def test_a_login_page_does_not_block_a_resend(ship, receiver):
    receiver.replies = [Reply(body=b"<title>Sign in</title>")]
    assert ship(code=1)["undelivered"] == SPANS == ship()["sent"]


@both_protocols
def test_rejected_spans_are_counted_and_a_batch_rejected_whole_goes_again(ship, receiver, protocol):
    receiver.replies = [Reply(rejected=512, message="over quota"), Reply(rejected=12, message="too old")]
    first = ship(protocol=protocol, code=1)
    assert (first["sent"], first["rejected"], first["undelivered"]) == (SPANS - 524, 524, 0)
    assert first["rejection"] == "too old" and len(receiver.tries) == 3
    second = ship(protocol=protocol)
    assert (second["sent"], second["already_sent"], second["rejected_before"]) == (512, SPANS - 512, 12)


@both_protocols
def test_it_waits_as_long_as_it_is_asked_to_and_says_why(ship, cli, receiver, folder, protocol):
    receiver.replies = [Reply(429, "slow down", retry_after=2)]
    said = cli("ship", folder, "--endpoint", receiver.endpoints[protocol], "--protocol", protocol)
    assert "Waiting, as the collector asks" in said and "Sent 1,200 spans" in said
    assert receiver.tries[1] - receiver.tries[0] >= 2


def test_a_file_that_is_no_ledger_is_refused_and_left_alone(ship, tmp_path):
    (tmp_path / "notes").write_text("12\n")
    assert "is not a record" in ship("", "--state", tmp_path / "notes", code=2)
    assert (tmp_path / "notes").read_text() == "12\n"


@pytest.mark.parametrize("line_end", [b"\r\n", b" \n"])
def test_a_ledger_that_was_saved_again_with_other_line_ends_still_counts(ship, receiver, folder, line_end):
    receiver.replies = [Reply(), Reply(400)]
    ship(code=1)
    (ledger,) = folder.glob(".shipped*")
    ledger.write_bytes(ledger.read_bytes().replace(b"\n", line_end))
    assert [ship()["sent"], ship()["sent"]] == [SPANS - 512, 0]
