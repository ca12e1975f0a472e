import pytest
from code_examples import SHOWN_BY, wording, wording_of_the_example

from otel_rl_trace.analysis import diagnoses
from otel_rl_trace.analysis.diagnoses.codes import CODES

_OF_THE_MANUAL = {"many_tool_calls"}  # its worked example adds this


@pytest.fixture(autouse=True)
def _findings_agree_with_the_reference(request, monkeypatch):
    """Every code that a test gets is declared, and a test in `SHOWN_BY` gets its codes' examples."""
    seen = []
    rank = diagnoses.by_importance

    def note_and_rank(findings):
        ranked = rank(findings)
        seen.extend(ranked)
        return ranked

    monkeypatch.setattr(diagnoses, "by_importance", note_and_rank)
    yield
    assert {each.code for each in seen} - _OF_THE_MANUAL <= CODES.keys(), "`declare` the code"
    test = request.node.nodeid.removeprefix("tests/analysis/")
    for code in (code for code in SHOWN_BY if SHOWN_BY[code] == test):
        printed = {wording(each.text, each.advice) for each in seen if each.code == code}
        assert wording_of_the_example(code) in printed, f"the example or the advice of {code} has drifted"
