"""What a service must answer: its `checks`, and its `quality`."""

from inferfleet.fleet.schema.values import Count, Section, Text


class Check(Section):
    """An answer must contain some text; or a prompt must be nearer to one text than to another."""

    prompt: Text
    """The prompt to send to every replica, with greedy decoding."""
    contains: Text | None = None
    """Text that the answer must contain, in the same letter case."""
    chat: bool = False
    """Sends the prompt through the chat route."""
    max_tokens: Count = 64
    """The longest answer. Without this key, a [thinking model](rollouts.md#thinking-models) gets
    more tokens."""
    near: Text | None = None
    """For `task: embed`: a text that must be nearer to the prompt than `far` is, by cosine. For
    `rerank`: a text that must score higher than `far`, with the prompt as the query."""
    far: Text | None = None
    """For `embed` and `rerank`: the text to compare `near` with."""
    model: Text | None = None
    """The model to ask, such as a [LoRA adapter](rollouts.md#checking-an-adapter)."""
