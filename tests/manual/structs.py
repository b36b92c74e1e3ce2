"""Reads the keys of a serialised Rust struct from its source, with their types and comments."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT

ITEM = re.compile(
    r"^#\[derive\([^)]*(?:S|Des)erialize[^)]*\)\]\n(?P<attributes>(?:#\[.*\n)*)"
    r"(?:pub\S* )?(?P<kind>struct|enum) (?P<name>\w+)(?:<.*>)? \{\n(?P<body>(?:.*\n)*?)\}",
    re.MULTILINE,
)
MEMBER = re.compile(
    r"(?P<doc>(?:^    ///.*\n)*)(?P<attributes>(?:^    #\[.*\n)*)"
    r"^    (?:pub\S* )?(?P<name>\w+)(?:: (?P<type>.*),|(?P<data>.*))$",
    re.MULTILINE,
)
SCALARS = {
    "bool": "boolean",
    r"[uf](8|16|32|64|size)": "number",
    r"\[f64; 2\]": "[low, high]",
    "str|String|PathBuf|Name|RateLimit|HumanDuration|Idle": "text",
}
WRAPPERS = {"Option": "{} or null", "Vec": "list of {}", "Sides": "{{native, vm}} of {}"}


@dataclass(frozen=True)
class Item:
    path: Path
    kind: str
    name: str
    attributes: str
    body: str

    def members(self):
        return [it for it in MEMBER.finditer(self.body) if "serde(skip)" not in it["attributes"]]


@functools.cache
def items():
    sources = sorted(ROOT.glob("crates/*/*/src/**/*.rs"))
    found = ((path, ITEM.finditer(path.read_text())) for path in sources)
    return [Item(path, **it.groupdict()) for path, matches in found for it in matches]


def find(name, near):
    """The item that a name means in the file `near`: one of the crate that it is imported from."""
    imported = re.findall(rf"^use (\w+)::[^;]*\b{name}\b", near.read_text(), re.MULTILINE)

    def nearness(item):
        shared_folders = len(set(item.path.parents) & set(near.parents))
        crate = item.path.relative_to(ROOT).parts[2]
        return item.path == near, crate in imported, shared_folders, -len(item.path.parts)

    return max((it for it in items() if it.name == name), key=nearness)


def key_of(member):
    renamed = re.search(r'serde\(rename = "(\w+)"', member["attributes"])
    return renamed[1] if renamed else member["name"]


def doc_of(member):
    text = " ".join(line.removeprefix("    /// ") for line in member["doc"].splitlines())
    return (
        re.sub(r"\[(`[\w:]+`)\]", r"\1", text)
        .replace("`None`", "Null")
        .replace("is Null", "is null")
    )


def variants(enum):
    joint = {"snake_case": "_", "kebab-case": "-"}
    joint = next((it for case, it in joint.items() if case in enum.attributes), "")
    return [re.sub(r"\B(?=[A-Z])", joint, key_of(it)).lower() for it in enum.members()]


def describe(type_, near):
    """A type in words, and the struct that is inside it, if any."""
    type_ = re.sub(r"^&'\w+ |<'\w+>", "", type_)
    if wrapped := re.fullmatch(r"(\w+)<(.*)>", type_):
        words, struct = describe(wrapped[2], near)
        return WRAPPERS[wrapped[1]].format(words), struct
    for pattern, words in SCALARS.items():
        if re.fullmatch(pattern, type_):
            return words, None
    if alias := re.search(rf"^type {type_} = (.*);", near.read_text(), re.MULTILINE):
        return describe(alias[1], near)
    item = find(type_, near)
    if item.kind == "struct":
        return "object", item
    return ", ".join(f"`{it}`" for it in variants(item)), None


def rows(struct, prefix="", described=None):
    """`(key, type, meaning)` for each key. With `described`, a recurring object is listed once."""
    for member in struct.members():
        key, doc = prefix + key_of(member), doc_of(member)
        if "serialize_with" in member["attributes"]:
            yield f"{prefix}*", "text", doc
            continue
        words, inner = describe(member["type"], struct.path)
        if "flatten" in member["attributes"]:
            yield from rows(inner, prefix, described) if inner else [(f"{prefix}*", "", doc)]
        elif described and inner in described:
            yield key, words, f"{doc} Its keys are those of `{described[inner]}`.".strip()
        else:
            yield key, words, doc
            if inner and described is not None:
                described[inner] = key
            if inner:
                yield from rows(inner, f"{key}.", described)
