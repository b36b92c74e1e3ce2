"""The gateway's table of request fields, and requests that are made from it."""

import functools
import json
import subprocess

from harness import BINARY

TEXTS = ["", " ", "a", "Hi there", "\0", "é😀\u202e", "<|im_end|>", "{", '"', "a" * 300, "a " * 900]
WRONG = [None, True, -1, 0.5, 2**31, 2**64, -1e300, "", "text", [], [None], [[]], {}, {"a": None}]
SCHEMAS = [
    {},
    {"type": "string", "pattern": "("},
    {"type": "string", "pattern": "^(a*)*(?!b)$"},
    {"type": "string", "minLength": 2**31, "maxLength": 1},
    {"type": "integer", "minimum": -(2**63), "exclusiveMaximum": 1e300},
    {"type": "integer", "minimum": 5, "maximum": 1},
    {"type": "array", "items": True, "minItems": 1999},
    {"type": ["object", "null"], "properties": {"": {"enum": [None, "é", 1e300]}}},
    {"type": "nothing", "required": 1},
    {"$ref": "#"},
    {"$ref": "other.json"},
    {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}},
    {"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [{"$ref": "#/$defs/a"}] * 2}}},
    {"anyOf": []},
    {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]},
]
GRAMMARS = [
    'root ::= "a"',
    "root ::= root",
    "root ::= ",
    "root ::= [^\\x00-\\U0010ffff]",
    "(" * 999,
]


@functools.cache
def table():
    """Each route's object. The enums of the table are a name, or {name: contents}."""
    return json.loads(subprocess.check_output([BINARY, "internal", "fields", "--json"]))


def unpack(enum):
    return (enum, None) if isinstance(enum, str) else next(iter(enum.items()))


def fields(object):
    """An object's fields, by name."""
    rows = object["fields"] + [row for group in object["groups"] for row in group["fields"]]
    return {name: row for row in rows for name in row["names"].split()}


def objects(kind):
    """The objects that a value of this kind may be, or may have as its items."""
    match unpack(kind):
        case "object", object:
            return [object]
        case "tagged", variants:
            return variants
        case "list", [item, _]:
            return objects(item)
        case "either", kinds:
            return [object for kind in kinds for object in objects(kind)]
    return []


class Generator:
    """Makes values that are mostly valid, and at the ends of their ranges."""

    def __init__(self, rng):
        self.rng = rng

    def change(self, body, object):
        """Gives a few fields of a good body other values."""
        known = fields(object)
        names = self.rng.sample(sorted(known), self.rng.randint(1, 3))
        # The few fields that have others inside are most of the table.
        nested = [it for it, row in known.items() if objects(unpack(row["outcome"])[1] or "none")]
        if nested and self.rng.random() < 0.5:
            names[0] = self.rng.choice(nested)
        return body | {name: self.field(name, known[name]) for name in names if name != "model"}

    def field(self, name, row):
        outcome, kind = unpack(row["outcome"])
        if outcome != "honoured" or self.rng.random() < 0.04:
            return self.rng.choice(WRONG)
        return self.rng.choice(GRAMMARS) if name == "grammar" else self.value(kind)

    def value(self, kind):
        pick = self.rng.choice
        match unpack(kind):
            case "bool", _:
                return pick([True, False])
            case "integer", [least, most]:
                return pick([least, least, most, most, 1, 1, 2, 2, least - 1, most + 1])
            case "number", [least, most]:
                return pick([least, most, (least + most) / 2, 0, 1e-40, 1e-30, 1, most + 1])
            case "text", _:
                return pick(TEXTS)
            case "word", words:
                return pick(words.split())
            case "list", [item, _]:
                return [self.value(item) for _ in range(pick([0, 1, 1, 2, 3]))]
            case "map", [item, _]:
                return {key: self.value(item) for key in self.rng.sample(["1", "-1", "", "a"], 2)}
            case "json", _:
                return pick([{}, {"a": [None]}, {"messages": 1}, {"enable_thinking": "no"}])
            case "schema", _:
                return pick(SCHEMAS)
            case "object", object:
                return self.object(object)
            case "tagged", variants:
                variant = pick(variants)
                return self.object(variant) | {"type": pick(variant["types"].split())}
            case "either", kinds:
                return self.value(pick(kinds))
        raise AssertionError(f"{kind} is a new kind")

    def object(self, object):
        known = fields(object)
        odds = min(0.5, 2 / max(len(known), 1))

        def is_given(row):
            is_refused = unpack(row["outcome"])[0] == "refused"
            return row["is_required"] or self.rng.random() < (0.02 if is_refused else odds)

        return {name: self.field(name, row) for name, row in known.items() if is_given(row)}
