"""One reply in the API's shapes: a chunk for each token, or the whole at the end."""

import time
import uuid
from typing import TYPE_CHECKING, Any

from rollpool.local.prompt import Prompt, Prompter
from rollpool.local.request import ChatRequest
from rollpool.local.text import TextStream
from rollpool.local.toolcalls import CallReader

if TYPE_CHECKING:
    from rollpool.local.sampling import Token

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # vLLM's stand-in for minus infinity, which JSON lacks.


class Reply:
    """Takes tokens until `finish_reason` is set. Streamed and plain replies share all the work."""

    def __init__(
        self,
        request: ChatRequest,
        prompt: Prompt,
        prompter: Prompter,
        *,
        model: str,
        max_tokens: int,
        end_ids: frozenset[int],
    ) -> None:
        self.finish_reason: str | None = None
        self._request = request
        self._prompt = prompt
        self._prompter = prompter
        self._max_tokens = max_tokens
        self._end_ids = end_ids
        self._head = {"id": _new_id("chatcmpl"), "created": int(time.time()), "model": model}
        self._text = TextStream(prompter.decode, request.stop)
        self._reader = CallReader(prompt.opening) if request.may_call_tools else None
        self._tokens: list[Token] = []
        self._pieces: list[str] = []  # The content that each token released.
        self._calls: list[Json] = []
        self._stop_reason: str | int | None = None

    def add(self, token: "Token") -> None:
        self._tokens.append(token)
        ended = token.id in self._end_ids
        content = "" if ended else self._content(self._text.feed(token.id))
        self._stop_reason = self._text.stopped_by
        if token.id in self._request.stop_token_ids:
            self._stop_reason = token.id

        if ended or self._text.stopped_by or self._made_its_one_call():
            content += self._finish("stop")
        elif len(self._tokens) == self._max_tokens:
            content += self._finish("length")
        self._pieces.append(content)

    def whole(self) -> Json:
        content = "".join(self._pieces)
        message: Json = {"role": "assistant", "content": content}
        if self._calls:
            message |= {"content": content or None, "tool_calls": self._calls}
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [self._choice(self._tokens, message=message)],
            "usage": self._usage(),
            "prompt_token_ids": self._prompt_ids(),
        }

    def first_chunk(self) -> Json:
        choice = self._choice([], delta={"role": "assistant", "content": ""})
        return self._chunk(choices=[choice], prompt_token_ids=self._prompt_ids())

    def latest_chunk(self) -> Json:
        delta: Json = {"content": self._pieces[-1]}
        if self._calls:
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(self._calls)]
        return self._chunk(choices=[self._choice(self._tokens[-1:], delta=delta)])

    def usage_chunk(self) -> Json:
        return self._chunk(choices=[], usage=self._usage())

    def _content(self, text: str) -> str:
        return self._reader.feed(text) if self._reader else text

    def _made_its_one_call(self) -> bool:
        return bool(
            self._reader and self._request.ends_at_first_call and self._reader.has_whole_call()
        )

    def _finish(self, reason: str) -> str:
        """End the reply, and return the content that was still held back."""
        self.finish_reason = reason
        content = self._content(self._text.finish())
        if self._reader is None:
            return content
        rest, calls = self._reader.finish()
        self._calls = [
            {"id": _new_id("call"), "type": "function", "function": vars(call)}
            for call in (calls if self._request.parallel_tool_calls else calls[:1])
        ]
        # As in vLLM, a call of a tool that the request named still ends in "stop".
        if calls and reason == "stop" and isinstance(self._request.tool_choice, str):
            self.finish_reason = "tool_calls"
        return content + rest

    def _chunk(self, **fields: object) -> Json:
        return {**self._head, "object": "chat.completion.chunk", **fields}

    def _choice(self, tokens: "list[Token]", **body: Json) -> Json:
        logprobs = None
        if self._request.logprobs and tokens:
            logprobs = {"content": [self._token_entry(token) for token in tokens]}
        return {
            "index": 0,
            **body,
            "logprobs": logprobs,
            "token_ids": [token.id for token in tokens] if self._request.return_token_ids else None,
            "finish_reason": self.finish_reason,
            "stop_reason": self._stop_reason,
        }

    def _token_entry(self, token: "Token") -> Json:
        top = [self._entry(*alternative) for alternative in token.top]
        return {**self._entry(token.id, token.logprob), "top_logprobs": top}

    def _entry(self, token_id: int, logprob: float) -> Json:
        text = self._prompter.spell(token_id)
        return {
            "token": f"token_id:{token_id}" if self._request.return_tokens_as_token_ids else text,
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": list(text.encode()),
        }

    def _prompt_ids(self) -> list[int] | None:
        return self._prompt.token_ids if self._request.return_token_ids else None

    def _usage(self) -> Json:
        prompt, completion = len(self._prompt.token_ids), len(self._tokens)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


def _new_id(kind: str) -> str:
    return f"{kind}-{uuid.uuid4().hex}"
