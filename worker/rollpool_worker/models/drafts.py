"""Making a request for the model server, and changing it until the server takes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rollpool_episode import jsontext
from rollpool_episode.agent import Agent
from rollpool_protocol.errors import UsageError
from rollpool_worker.dialects.form import Json, Malformed, Notes, present
from rollpool_worker.models.api import LATE_SYSTEM, Api, Prompt, media_in
from rollpool_worker.models.refusals import Cause, Refusal

_LENGTH_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(slots=True)
class Draft:
    """A request, as it changes with each refusal."""

    prompt: Prompt
    settings: Json
    notes: Notes
    lacking: frozenset[str]


class Drafter:
    """Remembers, for all of a job's calls, what its model has refused for good."""

    def __init__(self, agent: Agent, api: Api, notify: Callable[[str], None]) -> None:
        self._api, self._notify = api, notify
        self._fixed_notes: Notes = []
        try:
            self._fixed = {"model": agent.model, **api.options(agent.sampling, self._fixed_notes)}
        except Malformed as error:
            raise UsageError(f"the agent's sampling does not fit its API: {error}") from None
        if agent.max_tokens is not None:
            self._fixed[_length_name(self._fixed) or api.length_limit] = agent.max_tokens
        self._fixes_length = _length_name(self._fixed) is not None
        self._unsupported: set[str] = set()
        self._lacking: frozenset[str] = frozenset()

    def length_limit(self, options: Json, longest: int | None) -> float:
        """The most tokens that a reply to such a request can have."""
        limit = math.inf if longest is None else longest
        for settings in (self._fixed, options, self._api.defaults):
            if name := _length_name(settings):
                return min(limit, settings[name]) if type(settings[name]) is int else limit
        return limit

    def draft(self, prompt: Prompt, options: Json, longest: int | None) -> Draft:
        api, notes = self._api, list(self._fixed_notes)
        options = api.defaults | api.options(options, notes)
        if self._fixes_length:
            for name in _LENGTH_LIMITS:
                options.pop(name, None)
        draft = Draft(prompt, options | self._fixed, notes, self._lacking)
        settings = draft.settings
        if longest is not None:
            name = _length_name(settings) or api.length_limit
            own = settings.get(name)
            if type(own) is not int or own > longest:
                settings[name] = longest
                if own is not None:
                    notes.append(f"{name} was cut to {longest} to fit the token budget")
        api.reconcile(settings, notes)
        if self._unsupported:
            notes += [_do_without(n, settings) for n in sorted(self._unsupported & settings.keys())]
        return draft

    def body(self, draft: Draft, notes: Notes) -> bytes:
        conversation = self._api.conversation(draft.prompt, draft.lacking, notes)
        return b"%b,%b}" % (jsontext.encode(draft.settings)[:-1], conversation)

    def adapt(self, refusal: Refusal, draft: Draft) -> bool:
        """Whether the draft could be changed into one that the server may take."""
        cause, settings = refusal.cause, draft.settings
        if cause in (Cause.REQUEST, Cause.PASSING) and self._adapt_messages(refusal, draft):
            return True
        if refused := refusal.unsupported(settings.keys() - self._api.essential):
            self._unsupported.add(refused)
            draft.notes.append(_do_without(refused, settings))
            self._notify(draft.notes[-1])
            return True
        return refusal.is_about_length and self._adapt_length(refusal, draft)

    def _adapt_length(self, refusal: Refusal, draft: Draft) -> bool:
        settings = draft.settings
        if (name := _length_name(settings)) is None or not isinstance(asked := settings[name], int):
            return False
        if 0 < (room := refusal.room_for_reply()) < asked:
            settings[name] = room
            draft.notes.append(f"{name} was cut to {room} to fit the context window")
            return True
        # Agents ask for what their usual model can write, and a budget may be larger still.
        usual = self._api.defaults.get(name)
        if self._fixes_length or (usual is not None and usual >= asked):
            return False
        del settings[name]
        settings.update(present(**{name: usual}))
        draft.notes.append(
            f"the model cannot write {asked} tokens, so {name} was left at its default"
        )
        self._api.reconcile(settings, draft.notes)
        return True

    def _adapt_messages(self, refusal: Refusal, draft: Draft) -> bool:
        refused, lasting = refusal.media(media_in(draft.prompt) - draft.lacking)
        if refusal.is_about_system_messages:
            refused, lasting = {LATE_SYSTEM} - draft.lacking, True
        draft.lacking |= refused
        if lasting and (new := refused - self._lacking):
            self._lacking |= new
            self._notify(f"the model takes no {' or '.join(sorted(new))}; see the calls' notes")
        return bool(refused)


def _length_name(settings: Json) -> str | None:
    return next((name for name in _LENGTH_LIMITS if settings.get(name) is not None), None)


def _do_without(name: str, request: Json) -> str:
    value = request.pop(name)
    if name == "max_tokens":
        request["max_completion_tokens"] = value
        return "the model refuses max_tokens, so it was sent as max_completion_tokens"
    return f"the model refuses {name}, so it was left out"
