"""What a team does with OpenAI's client. A test runs this beside each release of that."""

import json
import sys

import openai
from tools import EXAMPLE, WEATHER


def client(key):
    return openai.OpenAI(base_url=sys.argv[1], api_key=key, max_retries=0)


def chat(who, text, model="chat", before=(), **more):
    messages = [*before, {"role": "user", "content": text}]
    return who.chat.completions.create(
        messages=messages, model=model, **{"max_tokens": 12, "temperature": 0, **more}
    )


def error_of(work):
    try:
        work()
    except openai.APIStatusError as error:
        return [type(error).__name__, error.status_code, str(error.code)]
    return None


search, interns = client("search-key"), client("interns-key")
question = "What is the capital of France?"
tools = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"}
reply = chat(search, "What is the weather in Paris?", before=EXAMPLE, max_tokens=80, **tools)
call = reply.choices[0].message.tool_calls[0].function
chunks = [
    one.choices[0].delta.content or "" for one in chat(search, question, stream=True) if one.choices
]
found = {
    "models": [sorted(model.id for model in who.models.list()) for who in (search, interns)],
    "retrieved": search.models.retrieve("org/embedder").id,
    "answer": chat(search, question).choices[0].message.content,
    "streamed": ["".join(chunks), len(chunks)],
    "call": [call.name, json.loads(call.arguments)],
    "dimensions": len(
        search.embeddings.create(input="Paris", model="org/embedder").data[0].embedding
    ),
    "wrong key": error_of(lambda: chat(client("engine-key"), question)),
    "forbidden": error_of(lambda: interns.embeddings.create(input="Paris", model="org/embedder")),
    "too large": error_of(lambda: chat(search, "x" * (20 << 20))),
    # The engine refuses these, which shows that they have reached it.
    "large": error_of(
        lambda: search.embeddings.create(
            input="a", model="org/embedder", encoding_format="none", user="x" * 10_000_000
        )
    ),
    "upload": error_of(
        lambda: search.audio.transcriptions.create(file=("a.wav", bytes(1 << 20)), model="chat")
    ),
}
with chat(interns, "Count to 100.", max_tokens=200, stream=True):
    found["limit"] = error_of(lambda: chat(interns, question))
print(json.dumps(found))
