"""The role that a span's name suggests, where it was given none. Recorder and reader share these patterns."""

import re
from functools import lru_cache

# The first that fits counts, since a tool or a judge may well call an engine.
PATTERNS = {
    "queue": "queue|pending|acquire|wait",
    "tool": "tool|sandbox",
    "reward": "reward|judge|verif|score|grader",
    "weight_sync": "refit|weight",
    "generation": "generat|engine|llm|decod|prefill|infer",
    "checkpoint": "checkpoint|ckpt",
    "validation": "validat|evaluat|(^|[._])(val|eval)($|[._])",
    "training": "update|optimi|backward|learn|train(ing|_step|_batch)?$",
}
NO_TOOL = "tool_?agent"  # an agent that uses tools


@lru_cache(maxsize=1024)
def role_by_name(name: str) -> str | None:
    name = re.sub(NO_TOOL, "", name.lower())
    return next((role for role, pattern in PATTERNS.items() if re.search(pattern, name)), None)
