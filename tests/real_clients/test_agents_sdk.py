"""OpenAI's Agents SDK, on the Responses API and on chat completions."""

import asyncio

import openai
import pytest
from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
)

from .common import (
    ARGUMENTS,
    ASK_FOR_CALL,
    MAX_TOKENS,
    PROD,
    REPORT,
    SYSTEM,
    Place,
    capital,
    weather,
)

RESPONSES = "/v1/responses"
MODELS = {RESPONSES: OpenAIResponsesModel, "/v1/chat/completions": OpenAIChatCompletionsModel}
both_apis = pytest.mark.parametrize("route", MODELS)


def run(caller, route, stream, functions=(), choice=None, output_type=None, **options):
    """The SDK forces the choice of tool only in the first turn."""
    settings = ModelSettings(
        tool_choice=choice, parallel_tool_calls=False, max_tokens=MAX_TOKENS, include_usage=True
    )

    async def to_the_end():
        url = f"{caller.url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key=caller.key, max_retries=0) as client:
            agent = Agent(
                name="guide",
                instructions=SYSTEM,
                model=MODELS[route](PROD, client),
                model_settings=settings,
                tools=[function_tool(function) for function in functions],
                output_type=output_type,
            )
            if not stream:
                return await Runner.run(agent, ASK_FOR_CALL, max_turns=2, **options)
            result = Runner.run_streamed(agent, ASK_FOR_CALL, max_turns=2, **options)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(to_the_end())
    usage = [(it.usage.input_tokens, it.usage.output_tokens) for it in result.raw_responses]
    assert caller.answered(route, len(usage)) == usage
    return result


def tool_outputs(result):
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


@both_apis
@pytest.mark.parametrize(
    ("functions", "choice"),
    [([weather], "required"), ([capital, weather], "weather")],
    ids=["any", "named"],
)
def test_a_tool_call_and_its_second_turn(caller, route, stream, functions, choice):
    result = run(caller, route, stream, functions, choice)
    assert tool_outputs(result) == [REPORT]
    assert "sunny" in result.final_output


@both_apis
def test_structured_output(caller, route, stream):
    assert run(caller, route, stream, output_type=Place).final_output == Place(**ARGUMENTS)


@both_apis
def test_structured_output_after_a_tool_call(caller, route, stream):
    result = run(caller, route, stream, [weather], "required", output_type=Place)
    assert tool_outputs(result) == [REPORT]
    assert result.final_output == Place(**ARGUMENTS)


def test_a_second_turn_that_names_the_previous_response(caller, stream):
    result = run(caller, RESPONSES, stream, [weather], "required", auto_previous_response_id=True)
    assert tool_outputs(result) == [REPORT]
    assert "sunny" in result.final_output
    first, second = caller.answered(RESPONSES, 2)
    assert second[0] > first[0]
