"""Messages and tools to token ids, through the model's chat template."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rollpool.local.request import ApiError, ChatRequest, CompletionRequest, Function, Message, Tool
from rollpool.local.toolcalls import Call, call_opening, read_calls, write_call

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Turn = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    opening: str  # The start of a forced tool call: in the prompt, since it is not sampled.


class Prompter:
    """One model's tokeniser and chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._template_has_tools = self._probe_tools()

    def prompt(self, request: ChatRequest) -> Prompt:
        opening = _forced_opening(request)
        try:
            text = self._render(request, native_tools=self._template_has_tools)
        except Exception as error:  # A template is a program, and can raise anything.
            message = f"The model's chat template refused these messages: {error}"
            raise ApiError(message, param="messages") from None
        return Prompt(self._tokenizer.encode(text + opening, add_special_tokens=False), opening)

    def token_ids(self, request: CompletionRequest, vocabulary: int) -> list[int]:
        ids = request.prompt
        if isinstance(ids, str):
            ids = self._tokenizer.encode(ids, add_special_tokens=request.add_special_tokens)
        if not ids:
            raise ApiError("The prompt has no tokens.", param="prompt")
        for token_id in (min(ids), max(ids)):  # One bad id would fail the whole batch.
            if not 0 <= token_id < vocabulary:
                raise ApiError(f"Token id {token_id} is out of vocabulary.", param="prompt")
        return ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def spell(self, token_id: int) -> str:
        return str(self._tokenizer.decode([token_id]))

    def _render(self, request: ChatRequest, *, native_tools: bool) -> str:
        tools = request.tools if request.may_call_tools else []
        options: dict[str, Any] = {"add_generation_prompt": True, **request.chat_template_kwargs}
        options["tokenize"] = False
        if native_tools:
            turns = [_native_turn(message) for message in request.messages]
            options["tools"] = [tool.model_dump(exclude_none=True) for tool in tools] or None
        else:
            turns = plain_turns(request.messages, tools)
        return str(self._tokenizer.apply_chat_template(turns, **options))

    def _probe_tools(self) -> bool:
        """Whether the template shows tools, and writes calls in the form that is parsed here.

        Templates that know nothing of tools drop them without a word, so the only way is to try.
        """
        call = {"function": {"name": "called", "arguments": '{"x": 1}'}}
        probe = {
            "tools": [{"function": {"name": "offered_tool", "description": "", "parameters": {}}}],
            "messages": [
                {"role": "user", "content": "Go."},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "Done."},
            ],
        }
        request = ChatRequest.model_validate(probe)
        try:
            text = self._render(request, native_tools=True)
        except Exception:
            return False
        return "offered_tool" in text and Call("called", '{"x": 1}') in read_calls(text)[1]


def plain_turns(messages: list[Message], tools: list[Tool]) -> list[Turn]:
    """Write tools, calls and results as plain text, for a template that knows none of them."""
    turns: list[Turn] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message.role == "tool":
            result = f"<tool_response>\n{message.content}\n</tool_response>"
            if previous and previous.role == "tool":  # Many templates insist that roles alternate.
                turns[-1]["content"] += f"\n{result}"
            else:
                turns.append({"role": "user", "content": result})
        else:
            parts = [message.content, *map(write_call, _calls(message))]
            turns.append({"role": _role(message), "content": "\n".join(filter(None, parts))})

    if tools:
        guide = _tool_guide([tool.function for tool in tools])
        if turns[0]["role"] == "system":
            turns[0]["content"] += f"\n\n{guide}"
        else:
            turns.insert(0, {"role": "system", "content": guide})
    return turns


def _tool_guide(functions: list[Function]) -> str:
    specs = json.dumps([f.model_dump(exclude_none=True) for f in functions], ensure_ascii=False)
    # The example uses a real tool: shown placeholders, small models invent names of their own.
    first = functions[0]
    arguments = dict.fromkeys((first.parameters or {}).get("properties", ()), "...")
    return (
        f"You have access to the following tools:\n<tools>{specs}</tools>\n\n"
        "To use a tool, reply with only a call in the following format:\n"
        + write_call(Call(first.name, json.dumps(arguments, ensure_ascii=False)))
    )


def _native_turn(message: Message) -> Turn:
    turn: Turn = {"role": _role(message), "content": message.content}
    if calls := _calls(message):
        turn["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": _arguments(call)}}
            for call in calls
        ]
    return turn


def _arguments(call: Call) -> object:
    try:
        return json.loads(call.arguments)  # Templates expect an object where the API has a string.
    except ValueError:
        return call.arguments


def _calls(message: Message) -> list[Call]:
    return [Call(call.function.name, call.function.arguments) for call in message.tool_calls or []]


def _role(message: Message) -> str:
    return "system" if message.role == "developer" else message.role


def _forced_opening(request: ChatRequest) -> str:
    if isinstance(request.tool_choice, Tool):
        return call_opening(request.tool_choice.function.name)
    if request.tool_choice == "required":
        return call_opening(request.tools[0].function.name if len(request.tools) == 1 else None)
    return ""
