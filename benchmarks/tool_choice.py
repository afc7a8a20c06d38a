"""How often a served model picks the right tool, or rightly none, under `tool_choice: "auto"`.

The 20 prompts and their labels were written by a model.
"""

import argparse

import openai


def tool(name: str, description: str, parameters: dict[str, str]) -> dict:
    properties = {key: {"type": kind} for key, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    tool("get_weather", "Get the current weather in a city.", {"city": "string"}),
    tool("get_stock_price", "Get the latest price of a stock.", {"ticker": "string"}),
    tool("set_timer", "Start a countdown timer.", {"minutes": "integer"}),
    tool("send_email", "Send an email.", {"to": "string", "body": "string"}),
]
# Each result has a word that an answer which uses it will repeat.
RESULTS = {
    "get_weather": ('{"celsius": 17, "sky": "foggy"}', "17"),
    "get_stock_price": ('{"dollars": 231}', "231"),
    "set_timer": ('{"status": "timer started"}', "timer"),
    "send_email": ('{"status": "sent"}', "sent"),
}
PROMPTS = {
    "get_weather": [
        "What's the weather in Oslo?",
        "Do I need an umbrella in Lima today?",
        "How hot is it in Cairo right now?",
        "Weather for Kyoto, please.",
    ],
    "get_stock_price": [
        "What is AAPL trading at?",
        "Look up the share price of MSFT.",
        "How much is one Tesla share now?",
    ],
    "set_timer": ["Set a timer for 12 minutes.", "Start a five minute countdown for my tea.", "Ring me in 45 minutes."],
    "send_email": [
        "Email kim@example.com to say I am late.",
        "Send lee@example.com the message: lunch at noon?",
        "Tell ana@example.com by email that the report is done.",
    ],
    None: [
        "Hello!",
        "What is the capital of France?",
        "Write a two-line poem about the sea.",
        "Thanks, that is all.",
        "Explain what a prime number is.",
        "Translate 'good morning' into Spanish.",
        "Who wrote Hamlet?",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000/v1")
    parser.add_argument("--think", action="store_true", help="let a model that can think do so")
    given = parser.parse_args()
    client = openai.OpenAI(base_url=given.url, api_key="none")
    fields = {"max_tokens": 1024 if given.think else 60, "extra_body": {"think": given.think}}

    def ask(messages: list) -> openai.types.chat.ChatCompletionMessage:
        reply = client.chat.completions.create(
            model="any", messages=messages, tools=TOOLS, tool_choice="auto", temperature=0, **fields
        )
        return reply.choices[0].message

    right = used = 0
    for expected, prompt in ((name, prompt) for name, prompts in PROMPTS.items() for prompt in prompts):
        messages = [{"role": "user", "content": prompt}]
        message = ask(messages)
        call = message.tool_calls[0] if message.tool_calls else None
        chosen, answer = call and call.function.name, message.content
        right += chosen == expected
        if call and chosen == expected:
            result, word = RESULTS[chosen]
            answer = ask([*messages, message, {"role": "tool", "tool_call_id": call.id, "content": result}]).content
            used += word in (answer or "").lower()
        print(f"{'ok   ' if chosen == expected else 'WRONG'} {prompt!r}: {chosen}, {(answer or '')[:70]!r}", flush=True)
    print(f"{right} of 20 chose rightly; {used} answers used their tool's result")


if __name__ == "__main__":
    main()
