"""Conversations, tools and schemas on all three chat APIs, in the shapes that the SDKs publish."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from harness import MODEL, NAME, QUESTION
from remote_mock import CHAT, events, record, tagged

pytest_plugins = ["agent_vms"]

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    RESPONSES: (Response, ResponseStreamEvent),
    MESSAGES: (Message, RawMessageStreamEvent),
}


def only(name, value):
    properties = {name: {"enum": [value]}}
    return {"type": "object", "properties": properties, "required": [name]}


TOOLS = {"visit": only("city", "Paris"), "cook": only("dish", "soup")}


def ask(server, route, stream, body):
    """Returns the whole answer. It, and each of its events, must be valid as the SDK's own type."""
    whole, event = TYPES[route]
    body = {"model": NAME, "temperature": 0, "max_tokens": 60, "stream": stream} | body
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    if not stream:
        return whole.model_validate(response.json())
    parse = pydantic.TypeAdapter(event).validate_json
    parsed = [parse(data) for data in events(response) if data != "[DONE]"]
    if route == RESPONSES:
        assert [it.sequence_number for it in parsed] == list(range(len(parsed)))
        state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
        for it in parsed:
            state.handle_event(it)
        done = [it.item for it in parsed if it.type == "response.output_item.done"]
        assert done == parsed[-1].response.output
        return parsed[-1].response
    if route == CHAT:
        state = ChatCompletionStreamState()
        for it in parsed:
            state.handle_chunk(it)
        return state.current_completion_snapshot
    with server.anthropic.messages.stream(
        model=NAME, messages=[], max_tokens=1, extra_body=body
    ) as again:
        return again.get_final_message()


def with_tools(route, choice):
    """A question that gives no reason to call a tool. `choice` is a name, required or auto."""
    is_named = choice in TOOLS
    if route == MESSAGES:
        tools = [{"name": name, "input_schema": schema} for name, schema in TOOLS.items()]
        choice = {"type": "tool", "name": choice} if is_named else {"type": choice}
        choice = {"type": "any"} if choice["type"] == "required" else choice
        return {"messages": QUESTION, "tools": tools, "tool_choice": choice}

    def function(**fields):
        return {"type": "function"} | ({"function": fields} if route == CHAT else fields)

    tools = [function(name=name, parameters=schema) for name, schema in TOOLS.items()]
    turns = {"messages" if route == CHAT else "input": QUESTION}
    return turns | {"tools": tools, "tool_choice": function(name=choice) if is_named else choice}


def with_schema(route, schema):
    format = {"type": "json_schema", "schema": schema}
    return {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        RESPONSES: {"text": {"format": format | {"name": "answer"}}},
        MESSAGES: {"output_config": {"format": format}},
    }[route]


def calls(answer):
    if isinstance(answer, Message):
        assert answer.stop_reason == "tool_use"
        return [(block.name, block.input) for block in answer.content]
    if isinstance(answer, Response):
        return [(item.name, json.loads(item.arguments)) for item in answer.output]
    assert answer.choices[0].finish_reason == "tool_calls"
    functions = [call.function for call in answer.choices[0].message.tool_calls]
    return [(it.name, json.loads(it.arguments)) for it in functions]


def text(answer):
    if isinstance(answer, Message):
        return "".join(block.text for block in answer.content)
    return answer.output_text if isinstance(answer, Response) else answer.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", TYPES)
def test_a_forced_tool_is_called_and_a_schema_is_kept_to(agents, route, stream):
    assert calls(ask(agents, route, stream, with_tools(route, "cook"))) == [
        ("cook", {"dish": "soup"})
    ]
    ((name, arguments),) = calls(ask(agents, route, stream, with_tools(route, "required")))
    assert list(arguments) == TOOLS[name]["required"]

    body = with_tools(route, "auto") | with_schema(route, only("city", "Rome")) | {"max_tokens": 20}
    assert json.loads(text(ask(agents, route, stream, body))) == {"city": "Rome"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", TYPES)
def test_a_model_that_wants_a_tool_gets_it_though_there_is_a_schema(agents, route, stream):
    # The test model knows no tools, but it follows examples.
    call = '<tool_call>\n{"name": "cook", "arguments": {"dish": "soup"}}\n</tool_call>'
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": call}] * 3
    body = with_tools(route, "auto") | with_schema(route, only("city", "Rome"))
    body["input" if route == RESPONSES else "messages"] = turns + turns[:1]
    assert calls(ask(agents, route, stream, body)) == [("cook", {"dish": "soup"})]


def test_a_stop_word_does_not_cut_a_forced_call(agents):
    body = with_tools(MESSAGES, "required") | {"stop_sequences": ["\n", '"']}
    ((name, arguments),) = calls(ask(agents, MESSAGES, False, body))
    assert list(arguments) == TOOLS[name]["required"]


def test_an_answer_that_the_grammar_cannot_hold_to_its_schema_is_an_error(agents):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    twins |= {"examples": [{"id": "a"}], "$defs": {"zod": {"pattern": "^(?!a)"}}}
    body = {"model": NAME, "messages": QUESTION} | with_schema(CHAT, twins | {"uniqueItems": True})
    response = agents.http.post(CHAT, json=body, headers=tagged("misfit"))
    assert (response.status_code, response.json()["error"]["code"]) == (422, "schema_not_kept")
    row = record(agents.home, "misfit")
    assert (row["outcome"], row["output_tokens"] > 0) == ("failed", True)


def test_tools_are_refused_where_the_template_would_drop_them(agents):
    for route in TYPES:
        response = agents.http.post(route, json=with_tools(route, "auto") | {"model": "gemma"})
        assert (response.status_code, "template has no tools" in response.text) == (400, True)


@pytest.mark.parametrize("model", ["qwen35", "gemma", NAME])
def test_late_system_and_developer_turns_reach_the_model(agents, model):
    def turns(role, words):
        roles = ["user", role, "assistant", "user", "user", role]
        return [{"role": it, "content": "Hi " * (words if it == role else 1)} for it in roles]

    def tokens(words):
        bodies = {
            MESSAGES: {"system": "Be brief.", "messages": turns("system", words)},
            RESPONSES: {"instructions": "Be brief.", "input": turns("developer", words)[1:]},
            CHAT: {"messages": turns("developer", words)[2:] + turns("system", words)[1:2]},
        }
        for route, body in bodies.items():
            usage = ask(agents, route, False, body | {"model": model, "max_tokens": 1}).usage
            cached = getattr(usage, "cache_read_input_tokens", 0)
            yield usage.prompt_tokens if route == CHAT else usage.input_tokens + cached

    assert [long - short for short, long in zip(tokens(1), tokens(11), strict=True)] == [20] * 3


def test_another_models_call_and_a_note_after_its_result_fit_mistrals_template(agents):
    def tokens(words):
        use = {"type": "tool_use", "id": "toolu_0123456789", "name": "cook", "input": {}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": "Done."}
        turns = [
            *QUESTION,
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result, {"type": "text", "text": "Hi " * words}]},
        ]
        return agents.anthropic.messages.count_tokens(model="mistral", messages=turns).input_tokens

    assert tokens(11) - tokens(1) == 10


def test_a_templates_own_refusal_is_a_400_in_its_words(agents):
    with pytest.raises(openai.BadRequestError, match="chat template refuses.*No user query"):
        agents.openai.chat.completions.create(
            model="qwen35", messages=[{"role": "system", "content": "Hi"}]
        )


def test_a_message_is_read_without_its_nulls_and_a_fault_is_named(agents):
    turn = {"role": "assistant", "content": "Hi.", "name": None, "reasoning_content": None}
    ask(agents, CHAT, False, {"messages": [*QUESTION, turn | {"tool_calls": None}, *QUESTION]})
    for turn, field in [({"content": "Hi"}, "role"), ({"role": "user", "text": "Hi"}, "content")]:
        with pytest.raises(openai.BadRequestError) as refusal:
            agents.openai.chat.completions.create(model=NAME, messages=[*QUESTION, turn])
        assert refusal.value.param == f"messages[1].{field}"


@pytest.mark.parametrize("stream", [False, True])
def test_each_api_says_why_an_answer_has_ended(agents, stream):
    story = [{"role": "user", "content": "Tell a long story."}]
    cut = ask(
        agents, RESPONSES, stream, {"input": story, "max_tokens": None, "max_output_tokens": 4}
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output[0].status, cut.usage.output_tokens) == ("incomplete", 4)
    ends = {"messages": QUESTION, "input": QUESTION, "grammar": 'root ::= "It is Paris."'}
    assert ask(agents, RESPONSES, stream, ends).status == "completed"

    def stop(**more):
        message = ask(agents, MESSAGES, stream, ends | more)
        return message.stop_reason, message.stop_sequence, len(message.content)

    assert stop() == ("end_turn", None, 1)
    assert stop(stop_sequences=["Rome", "Paris"]) == ("stop_sequence", "Paris", 1)
    assert [stop(max_tokens=it) for it in (2, 0)] == [("max_tokens", None, n) for n in (1, 0)]
    full = {"model": "gemma", "messages": [{"role": "user", "content": "a " * 470}]}
    full |= {"grammar": None}
    assert stop(**full, ignore_eos=True)[0] == "model_context_window_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_has_its_own_place_and_can_be_turned_off(agents, stream):
    short = {"model": "qwen35", "max_tokens": 3}
    thought = ask(agents, MESSAGES, stream, short | {"messages": QUESTION}).content
    assert [(block.type, block.thinking != "") for block in thought] == [("thinking", True)]
    off = short | {"messages": QUESTION, "thinking": {"type": "disabled"}}
    assert [block.type for block in ask(agents, MESSAGES, stream, off).content] == ["text"]

    response = ask(agents, RESPONSES, stream, short | {"input": QUESTION})
    assert [item.content[0].text for item in response.output] == [thought[0].thinking]
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    off = short | {"input": QUESTION, "reasoning": {"effort": "none"}}
    assert [item.type for item in ask(agents, RESPONSES, stream, off).output] == ["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_tools_in_a_namespace_and_custom_tools_come_back_as_they_were_given(agents, stream):
    cook = {"type": "function", "name": "cook", "parameters": TOOLS["cook"]}
    tools = [
        {"type": "namespace", "name": "kitchen", "description": "Food", "tools": [cook]},
        {"type": "web_search", "external_web_access": False},
    ]
    body = {"input": QUESTION, "tools": tools, "tool_choice": "required"}
    (call,) = ask(agents, RESPONSES, stream, body).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == (
        "kitchen",
        "cook",
        {"dish": "soup"},
    )
    body["tools"] = [{"type": "custom", "name": "say"}]
    (call,) = ask(agents, RESPONSES, stream, body).output
    assert (call.type, call.name, "France" in call.input) == ("custom_tool_call", "say", True)

    for hosted in ("web_search", "code_interpreter"):
        with pytest.raises(openai.BadRequestError, match=f"{hosted}.* is not supported"):
            agents.openai.responses.create(model=NAME, input="Hi", tools=[{"type": hosted}])


def test_a_response_is_continued_as_if_it_had_been_sent_again(agents):
    def respond(**body):
        return ask(agents, RESPONSES, False, body | {"max_tokens": 8})

    first = respond(input=QUESTION, instructions="Be brief.")
    more = [{"role": "user", "content": "And of Italy?"}]
    earlier = {"role": "assistant", "content": first.output_text}
    resent = respond(input=[*QUESTION, earlier, *more])
    reference = {"type": "item_reference", "id": first.output[0].id}
    for body in [
        {"input": more, "previous_response_id": first.id},
        {"input": [*QUESTION, reference, *more]},
    ]:
        again = respond(**body)
        assert again.output_text == resent.output_text
        assert again.usage.input_tokens == resent.usage.input_tokens

    unstored = respond(input="Hi", store=False).id
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not stored"):
        agents.openai.responses.create(model=NAME, input="Hi", previous_response_id=unstored)
    files = [file for file in agents.home.path.glob("ledger.*") if file.is_file()]
    assert all(b"Italy" not in file.read_bytes() for file in files)


def test_truncation_drops_old_turns_and_only_when_asked(agents):
    old = [{"role": role, "content": "a " * 100} for role in ["user", "assistant"] * 4]
    body = {"model": "gemma", "input": old + QUESTION, "max_output_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="context size"):
        agents.openai.responses.create(**body)
    assert 200 < agents.openai.responses.create(**body, truncation="auto").usage.input_tokens < 512


def test_a_deferred_tool_costs_nothing_until_a_result_refers_to_it(agents):
    def tokens(is_deferred, result):
        use = {"type": "tool_use", "id": "1", "name": "visit", "input": {}}
        turns = [
            *QUESTION,
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", **result}]},
        ]
        visit, cook = with_tools(MESSAGES, "auto")["tools"]
        tools = [visit, cook | {"defer_loading": is_deferred}]
        return agents.anthropic.messages.count_tokens(model=NAME, messages=turns, tools=tools)

    found = {"content": [{"type": "tool_reference", "tool_name": "cook"}]}
    assert tokens(True, {}).input_tokens < tokens(False, {}).input_tokens - 20
    assert tokens(True, found) == tokens(False, found)


@pytest.mark.parametrize("max_tokens", [3, None], ids=["whole", "gathered from a stream"])
def test_log_probabilities_have_the_documented_shapes(agents, max_tokens):
    body = {"model": NAME, "temperature": 0, "max_tokens": max_tokens, "stop": "Paris"}
    for top in (None, 3):
        answer = agents.openai.chat.completions.create(
            **body, messages=QUESTION, logprobs=True, top_logprobs=top
        )
        tokens = answer.choices[0].logprobs.content
        assert "".join(it.token for it in tokens).startswith("The capital of")
        assert {len(it.top_logprobs) for it in tokens} == {top or 0}

    body |= {"prompt": "1, 2, 3, 4, 5,", "stop": "7", "logprobs": 3}
    (choice,) = Completion.model_validate(
        agents.http.post("/v1/completions", json=body).json()
    ).choices
    assert choice.logprobs.tokens[:3] == [" ", "6", ","]
    assert choice.logprobs.text_offset[:3] == [0, 1, 2]
    assert choice.logprobs.top_logprobs[1]["6"] == choice.logprobs.token_logprobs[1]
    native = agents.http.post("/completion", json=body).json()
    assert [it["token"] for it in native["completion_probabilities"]] == choice.logprobs.tokens
    assert native["content"] == choice.text


def test_a_bias_on_another_tokenizers_id_is_refused(agents):
    with pytest.raises(openai.BadRequestError, match="logit_bias has a token id"):
        agents.openai.chat.completions.create(
            model=NAME, messages=QUESTION, logit_bias={"99999": 5}
        )


def test_names_and_paths_are_taken_as_clients_write_them(agents):
    body = {"model": "gemma:latest", "messages": QUESTION, "max_tokens": 1}
    for path in ("/chat/completions", "/v1//chat/completions/", "/v1/v1/chat/completions"):
        assert agents.http.post(path, json=body).json()["model"] == "gemma"
    for route, stream in [(CHAT, True), (RESPONSES, True), (MESSAGES, True), (MESSAGES, False)]:
        assert ask(agents, route, stream, body | {"input": "Hi"}).model == "gemma"
    assert agents.openai.models.retrieve(f"{MODEL}:latest").id == NAME
    ollama = agents.http.get("/api/tags")
    assert (ollama.status_code, "ends in /v1" in ollama.text) == (404, True)


def test_a_route_for_another_task_names_the_models(agents):
    with pytest.raises(anthropic.BadRequestError, match="embedder is a model for embedding"):
        agents.anthropic.messages.create(model="embedder", messages=QUESTION, max_tokens=1)
    for model, task in [(NAME, "generation"), ("reranker", "reranking")]:
        with pytest.raises(openai.BadRequestError, match=f"a model for {task}"):
            agents.openai.embeddings.create(model=model, input="a")
        assert agents.openai.models.retrieve(model).task == task


def test_a_model_with_no_chat_template_is_served_with_a_warning(home, model_file):
    path, key = home.path / "base.gguf", b"tokenizer.chat_template"
    path.write_bytes(model_file.read_bytes().replace(key, key.upper(), 1))
    run = ("Hi", "--driver", "process", "--ctx", "512", "--", "-n", "1")
    assert "has no chat template" in home.run("run", path, *run).stderr
