"""The `openai` client's table. Its tokens come from the answer's bytes, as any engine's do."""

import os
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from otel_rl_trace.integrations import rows
from otel_rl_trace.integrations.engines.requests import GENERATING_PATH
from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.openai_text import Transcribing
from otel_rl_trace.integrations.parts.blocks import Nested
from otel_rl_trace.integrations.patch import Patch
from otel_rl_trace.integrations.table import Integration
from otel_rl_trace.tracing import transcripts
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import REMOTE
from otel_rl_trace.tracing.held import HeldSpan
from otel_rl_trace.tracing.scope import current_role, current_scope


class _Conversation(NamedTuple):
    uid: str
    length: int
    last_message: object


_conversation: ContextVar[_Conversation | None] = ContextVar("otel_rl_trace_conversation", default=None)


class Call(Block[None]):
    """A streamed one lasts until its stream is closed, which the client does at its end."""

    def __init__(self, hook: Hook, body: dict[str, Any]) -> None:
        self._hook = hook
        self._body = body
        self._span = HeldSpan()
        self._current: Block[None] = Block()

    def open(self) -> None:
        scope = current_scope()
        sample = None if scope is not None and scope.has_rollouts else _sample_for(self._body)
        model = {"gen_ai.request.model": self._body.get("model")}
        self._span.start(sample, self._hook.stage, **self._hook.keywords, **model)
        self._current = self._span.current()
        self._current.__enter__()

    def close(self, error: BaseException | None) -> None:
        self._current.leave(None, error, None)
        response: Any = getattr(self.result, "response", None) or getattr(self.result, "http_response", None)
        if error is not None or getattr(response, "is_closed", True):
            self._span.end(error)
            return
        weakref.finalize(response, self._span.end, GeneratorExit())
        for name in ("close", "aclose"):
            if hasattr(response.stream, name):
                Patch(response.stream, name, lambda close: partial(_closed, self._span, close)).install()


def _closed(span: HeldSpan, close: Callable[[], Any]) -> Any:
    span.end()
    return close()


def call(hook: Hook, options: Any) -> Block[None] | None:
    """A framework's own span may be the generation already. A tool's or a judge's call is theirs."""
    role, scope = current_role()
    is_elsewhere = scope is not None and any(span.state == REMOTE for span in scope.spans)
    if (
        role in ("tool", "reward")
        or options.method.lower() != "post"
        or not GENERATING_PATH.search(options.url)
    ):
        return None
    body = options.json_data if isinstance(options.json_data, dict) else {}
    blocks: list[Block[None]] = [Call(hook, body)] if role != "generation" or is_elsewhere else []
    if transcripts.are_wanted():
        blocks.append(Transcribing(body))
    return Nested(*blocks)


def _sample_for(body: dict[str, Any]) -> dict[str, Any]:
    """Outside any rollout, each conversation is one. It goes on in the thread or task that began it."""
    messages = body.get("messages") or body.get("input")
    messages = messages if isinstance(messages, list) else []
    before = _conversation.get()
    uid = os.urandom(5).hex()
    if before and 0 < before.length < len(messages) and messages[before.length - 1] == before.last_message:
        uid = before.uid
    _conversation.set(_Conversation(uid, len(messages), messages[-1] if messages else None))
    return {"uid": uid, "task_name": "openai"}


_ROWS = [
    rows.Row(f"openai._base_client:{client}.request", "generate", role="generation", always=True, around=call)
    for client in ("SyncAPIClient", "AsyncAPIClient")
]

INTEGRATION = Integration("openai", ">=2.54", rows=_ROWS)
