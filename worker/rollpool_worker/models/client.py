"""One agent's calls to its model servers, with bounded retries."""

import asyncio
import os
import random
import re
import zlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn, Protocol
from urllib.parse import parse_qsl, quote, urlsplit

from rollpool_episode.agent import Agent
from rollpool_episode.settings import Limits, over_limit
from rollpool_protocol.errors import UsageError
from rollpool_protocol.text import shorten
from rollpool_worker.clock import Clock, Expired, Scope
from rollpool_worker.dialects.form import Json, Malformed
from rollpool_worker.faults import Fault
from rollpool_worker.models.anthropic_api import AnthropicApi
from rollpool_worker.models.api import Api, Prompt
from rollpool_worker.models.chat_api import ChatApi
from rollpool_worker.models.drafts import Draft, Drafter
from rollpool_worker.models.http import Broken, Origin, Response, TooLarge, Unreachable
from rollpool_worker.models.refusals import Cause, Refusal
from rollpool_worker.models.replies import BadReply, Reply, read_reply
from rollpool_worker.models.responses_api import ResponsesApi

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S, _LONGEST_RETRY_AFTER_S = 0.5, 30.0, 120.0
_APIS = {"chat": ChatApi(), "responses": ResponsesApi(), "anthropic": AnthropicApi()}
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_MOST_WORDS = 2000
_PLAIN_SESSION = re.compile(r"[!-~]+")
_jitter = random.SystemRandom()  # The global generator belongs to users' code.


class Caller(Protocol):
    """The rollout on whose behalf a call is made."""

    id: str
    group_id: str
    model_timeout_s: float

    def permit(self) -> Awaitable[None] | None: ...
    def return_permit(self, tokens: int) -> None: ...


class _Server(NamedTuple):
    url: str
    origin: Origin
    head: bytes


class _Setback(Exception):
    """One try failed, and another may not."""

    def __init__(self, text: str, wait_s: float = 0.0, code: str | None = None) -> None:
        self.text, self.wait_s, self.code = text, wait_s, code


class ModelClient:
    def __init__(
        self,
        agent: Agent,
        limits: Limits,
        clock: Clock,
        origin: Callable[[str, str], Origin],
        notify: Callable[[str], None],
    ) -> None:
        self._limits, self._clock, self._notify = limits, clock, notify
        self._api = api = _APIS[agent.api]
        self._key_variable = agent.api_key_env or api.key_variable
        self._secrets: list[str] = []
        headers = self._headers(agent)
        urls = [agent.base_url] if isinstance(agent.base_url, str) else agent.base_url
        self._secrets += [value for url in urls for _, value in parse_qsl(urlsplit(url).query)]
        self._servers = [_server(url, api, headers, origin) for url in urls]
        self._session_header = (agent.session_header or "").encode()
        self.drafter = Drafter(agent, api, notify)

    async def complete(
        self, caller: Caller, prompt: Prompt, options: Json, longest: int | None = None
    ) -> Reply:
        """Raises Fault. `options` are the harness's; the agent's own settings override them.

        `longest` is what the rollout's budget leaves for the reply.
        """
        try:
            return await self._complete(caller, self.drafter.draft(prompt, options, longest))
        except Malformed as error:
            message = f"the request cannot be put to the model's API: {error}"
            raise Fault("model", message, "request_refused") from None

    async def _complete(self, caller: Caller, draft: Draft) -> Reply:
        # A group shares its prompt, so it shares a server's prefix cache.
        turn = zlib.crc32(caller.group_id.encode()) if len(self._servers) > 1 else 0
        tries = 0
        while True:
            server = self._servers[(turn + tries) % len(self._servers)]
            notes = list(draft.notes)
            try:
                answer = await self._try(caller, server, self.drafter.body(draft, notes))
                if isinstance(answer, Reply):
                    answer.tries = tries + 1
                    if notes:
                        answer.notes = tuple(dict.fromkeys([*answer.notes, *notes]))
                    return answer
                if not self.drafter.adapt(answer, draft):
                    self._fail(server, answer)
            except _Setback as setback:
                tries += 1
                text = shorten(self.redact(setback.text), _MOST_WORDS)
                if tries >= self._limits.model_tries:
                    raise Fault("model", f"{text} (tried {tries} times)", setback.code) from None
                if tries == 1:
                    self._notify(f"{shorten(text, 300)}; trying again")
                backoff = min(_FIRST_BACKOFF_S * 2 ** min(tries - 1, 10), _LONGEST_BACKOFF_S)
                asked = min(_LONGEST_RETRY_AFTER_S, setback.wait_s) if setback.wait_s > 0 else 0
                await asyncio.sleep(max(asked, backoff * _jitter.uniform(0.75, 1)))

    async def _try(self, caller: Caller, server: _Server, body: bytes) -> Reply | Refusal:
        limits, head, tokens = self._limits, server.head, 0
        if len(body) > limits.request_bytes:
            raise Fault("model", over_limit("the request", len(body), limits, "request_bytes"))
        if self._session_header:
            session = caller.id if _PLAIN_SESSION.fullmatch(caller.id) else quote(caller.id)
            head = b"%b%b: %b\r\n" % (head, self._session_header, session.encode())
        if waiting := caller.permit():
            await waiting
        try:
            with Scope(self._clock, caller.model_timeout_s):
                response = await server.origin.post(head, body, limits.request_bytes)
            if response.status != 200:
                return Refusal(response)
            reply = _read(server, response, limits, self._api)
            # A server that reports no usage still counts against the budget, by estimate.
            tokens = reply.prompt_tokens + reply.completion_tokens
            tokens = tokens or (len(body) + len(reply.body)) // 4
            return reply
        except Unreachable as error:
            raise _Setback(f"cannot reach {server.url}: {error}", code="unreachable") from None
        except Broken as error:
            raise _Setback(f"{server.url} failed in mid-call: {error}") from None
        except Expired:
            seconds = caller.model_timeout_s
            raise _Setback(
                f"{server.url} gave no reply in {seconds:g} s (timeout 'model')"
            ) from None
        except TooLarge:
            raise Fault(
                "model",
                f"the reply of {server.url} is over {limits.request_bytes:,} bytes, "
                "the limit 'request_bytes'",
            ) from None
        finally:
            caller.return_permit(tokens)

    def _fail(self, server: _Server, refusal: Refusal) -> NoReturn:
        words = shorten(self.redact(refusal.words), _MOST_WORDS)
        text = f"{server.url} answered {refusal.status}: {words}"
        match refusal.cause:
            case Cause.PASSING:
                raise _Setback(text, refusal.retry_after_s())
            case Cause.KEY:
                way_out = f"Put a valid key in {self._key_variable}, where the workers run."
                raise Fault("model", f"{text} {way_out}", "key_refused")
            case Cause.QUOTA:
                raise Fault("model", text, "quota_spent")
            case Cause.OVERFLOW:
                raise Fault("model", text, "context")
        if refusal.status == 404:
            text += " Check the model's name, and the URL, which usually ends in /v1."
        raise Fault("model", text, "request_refused")

    def _headers(self, agent: Agent) -> dict[str, str]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        headers["User-Agent"] = "rollpool"
        has_key = agent.api_key_env or os.environ.get(self._key_variable, "").strip()
        headers |= self._api.headers(self._secret(self._key_variable) if has_key else None)
        own = {name.lower() for name in agent.headers}
        headers = {name: text for name, text in headers.items() if name.lower() not in own}
        for name, text in agent.headers.items():
            headers[name] = _VARIABLE.sub(lambda found: self._secret(found[1]), text)
            self._secrets.append(headers[name])
        return headers

    def _secret(self, variable: str) -> str:
        value = os.environ.get(variable, "").strip()
        if not value:
            raise UsageError(f"{variable} is not set where the workers run. Export it there.")
        if not value.isprintable():
            raise UsageError(f"{variable} holds a control character. Export the key alone.")
        self._secrets.append(value)
        return value

    def redact(self, text: str) -> str:
        """The text without this agent's secrets."""
        for secret in self._secrets:
            if len(secret) >= 8:  # Anything shorter is a placeholder, and may be a common word.
                text = text.replace(secret, "[secret]")
        return text


def _server(
    url: str, api: Api, headers: dict[str, str], origin: Callable[[str, str], Origin]
) -> _Server:
    parts = urlsplit(url)
    path = api.path(parts.path)
    connections = origin(parts.scheme, parts.netloc)
    head = connections.head(f"{path}?{parts.query}" if parts.query else path, headers)
    return _Server(f"{parts.scheme}://{parts.netloc}{path}", connections, head)


def _read(server: _Server, response: Response, limits: Limits, api: Api) -> Reply:
    try:
        return read_reply(response.body, limits, api)
    except BadReply as error:
        raise _Setback(f"{server.url}: {error}: {Refusal(response).words}") from None
