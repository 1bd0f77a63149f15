"""Lays the user's pbtxt over a generated configuration."""

from trtd.config.text_format import Message, Value, messages, text

_MATCHED_BY = {"input": "name", "output": "name", "parameters": "key"}


def merged(base: Message, extra: Message) -> Message:
    """A field replaces the one of its name, but for tensors, parameters and instance groups."""
    result = base | extra
    for field, key in _MATCHED_BY.items():
        by_key: dict[str, Message] = {}
        for each in (*messages(base, field), *messages(extra, field)):
            by_key[text(each, key)] = by_key.get(text(each, key), {}) | each
        if by_key:
            result[field] = [*by_key.values()]
    # Every group needs the plan's GPUs and profiles.
    inherited = next(iter(messages(base, "instance_group")), {})
    groups: list[Value] = [inherited | each for each in messages(extra, "instance_group")]
    return result | {"instance_group": groups} if groups else result
