"""How one release's JSON differs from another's, as a program that reads it would notice."""

from collections import defaultdict

TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "list",
    dict: "object",
}


def nodes(value, path=""):
    """Each value and its path. The items of a list share a path, unless their `type` differs."""
    yield path, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from nodes(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            kind = item.get("type") if isinstance(item, dict) else None
            yield from nodes(item, f"{path}[{kind if isinstance(kind, str) else ''}]")


def shape(value):
    types = defaultdict(set)
    for path, inner in nodes(value):
        types[path].add(TYPES[type(inner)])
    return types


def lost_fields(old, new):
    """The fields of `old` that `new` lacks or gives another type, each with its path."""
    before, after, lost = shape(old), shape(new), []
    for path, was in before.items():
        now = after.get(path, set())
        # A program that reads a fraction also reads a whole number.
        readable = was | {"null"} | ({"integer"} if "number" in was else set())
        if any(path.startswith((f"{above}.", f"{above}[")) for above in lost):
            continue
        # A list of warnings may well be empty.
        if not now and path.endswith("[]") and "object" not in was:
            continue
        if not now or (was != {"null"} and (now == {"null"} or now - readable)):
            lost.append(path)
            yield path, f"was {'/'.join(sorted(was))}, and is {'/'.join(sorted(now)) or 'missing'}"


def changed_values(old, new, path=""):
    """The values of `old` that `new` lacks or has changed, each with its path."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from changed_values(value, new[key], f"{path}.{key}")
            else:
                yield f"{path}.{key}", f"was {value!r:.200}, and is missing"
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield path, f"had {len(old)} items, and has {len(new)}"
        else:
            for index, pair in enumerate(zip(old, new, strict=True)):
                yield from changed_values(*pair, f"{path}[{index}]")
    elif old != new or type(old) is not type(new):
        yield path, f"was {old!r:.200}, and is {new!r:.200}"
