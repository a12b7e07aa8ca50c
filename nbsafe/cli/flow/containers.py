"""Lists and dicts: their items and their methods."""

from __future__ import annotations

from nbsafe.cli.flow.memory import Memory
from nbsafe.cli.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Collection,
    Constant,
    UnknownKey,
    Value,
    either,
    key_of,
    options,
    sequence,
)

MOST_ITEMS = 1000


def elements(value: Value) -> tuple[list[Value], bool]:
    """What a loop over `value` gives, and whether that is all of it, in order."""
    if isinstance(value, Collection):
        if value.is_mapping:
            return [UNKNOWN if isinstance(key, UnknownKey) else Constant(key) for key in value.items], value.is_exact
        return list(value.items.values())[:MOST_ITEMS], value.is_exact and len(value.items) <= MOST_ITEMS
    collections = [option for option in options(value) if isinstance(option, Collection)]
    return [item for collection in collections for item in elements(collection)[0]][:MOST_ITEMS], False


def item_of(collection: Collection, key: Value, default: Value = UNKNOWN) -> Value:
    if not isinstance(key, Constant):
        return either(collection.items.values())
    if collection.is_mapping:
        guesses = [value for held, value in collection.items.items() if isinstance(held, UnknownKey)]
        return collection.items.get(key.value) or (default if collection.is_exact else either(guesses))
    if collection.is_exact and isinstance(key.value, int):
        return collection.items.get(key.value + len(collection.items) * (key.value < 0), UNKNOWN)
    return either(collection.items.values())


def slice_of(collection: Collection, bounds: list[Value]) -> Value:
    numbers = [b.value for b in bounds if isinstance(b, Constant) and isinstance(b.value, int | None)]
    if collection.is_exact and len(numbers) == len(bounds) and numbers[-1] != 0:
        return sequence(list(collection.items.values())[slice(*numbers)])
    return sequence(collection.items.values(), is_exact=False)


def set_item(memory: Memory, collection: Collection, key: Value, value: Value) -> None:
    slot = key_of(key)
    if not collection.is_mapping and isinstance(slot, int) and slot < 0:
        slot += len(collection.items)
    collection.is_exact &= isinstance(key, Constant)
    memory.store(collection.items, slot, value)


def update(memory: Memory, mapping: Collection, source: Value) -> None:
    """Add a dict's items, or a list's pairs."""
    if isinstance(source, Collection) and not source.is_mapping:
        for pair in source.items.values():
            if isinstance(pair, Collection):
                set_item(memory, mapping, item_of(pair, Constant(0)), item_of(pair, Constant(1)))
        mapping.is_exact &= source.is_exact
        return
    sources = [option for option in options(source) if isinstance(option, Collection) and option.is_mapping]
    mapping.is_exact &= len(sources) == len(options(source)) and all(each.is_exact for each in sources)
    for key in dict.fromkeys(key for each in sources for key in each.items):
        memory.store(mapping.items, key, either(each.items[key] for each in sources if key in each.items))


def call_method(memory: Memory, collection: Collection, name: str, arguments: Arguments) -> Value:
    if name == "copy":
        return Collection(dict(collection.items), collection.is_mapping, collection.is_exact)
    if name == "clear":
        _refill(memory, collection, [])
        return NONE
    call = _call_dict_method if collection.is_mapping else _call_list_method
    return call(memory, collection, name, arguments)


def _call_dict_method(memory: Memory, mapping: Collection, name: str, arguments: Arguments) -> Value:
    keys, is_exact = elements(mapping)
    if name in ("keys", "values"):
        return sequence(keys if name == "keys" else mapping.items.values(), is_exact=is_exact)
    if name == "items":
        return sequence(map(sequence, zip(keys, mapping.items.values(), strict=True)), is_exact=is_exact)
    if name == "update":
        for source in [*arguments.positional, Collection(dict(arguments.keywords), is_mapping=True)]:
            update(memory, mapping, source)
    if name not in ("get", "pop", "setdefault"):
        return UNKNOWN
    key = arguments.get(0, "key")
    found = item_of(mapping, key, arguments.get(1, "default", NONE))
    if name != "get" and isinstance(key, Constant):
        memory.store(mapping.items, key.value, found if name == "setdefault" else None)
    return found


def _call_list_method(memory: Memory, collection: Collection, name: str, arguments: Arguments) -> Value:
    items, first = list(collection.items.values()), arguments.get(0, "", Constant(-1))
    index = first.value if isinstance(first, Constant) and isinstance(first.value, int) else -1
    index = max(-len(items) - 1, min(index, len(items)))
    popped = UNKNOWN
    if name in ("append", "add"):
        items.append(first)
    elif name == "insert":
        items.insert(index, arguments.get(1, ""))
    elif name == "extend":
        more, is_exact = elements(first)
        items += more
        collection.is_exact &= is_exact
    elif name == "pop" and -len(items) <= index < len(items):
        popped = items.pop(index)
    elif name == "remove" and first in items:
        items.remove(first)
    elif name in ("sort", "reverse"):
        collection.is_exact = False
    collection.is_exact &= len(items) <= MOST_ITEMS
    _refill(memory, collection, items[:MOST_ITEMS])
    return popped


def _refill(memory: Memory, collection: Collection, items: list[Value]) -> None:
    new = dict(enumerate(items))
    for key in collection.items | new:
        if collection.items.get(key) is not new.get(key):
            memory.store(collection.items, key, new.get(key))
