"""The shape of the workspace: which folder may use which, and how tangled a crate may be."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CRATES = sorted(
    path.parent for top in ("crates", "guest") for path in (ROOT / top).rglob("Cargo.toml")
)
# A crate may depend on its own folder and on those before it.
LAYERS = ["base", "compute", "data", "vm", "serve", "tools"]
LARGEST_CYCLE = 3


def code_of(path):
    """A file without its comments and its unit tests."""
    code = re.sub(r"//.*", "", path.read_text())
    return re.split(r"^#\[cfg\(test\)\]\nmod \w+ \{", code, flags=re.MULTILINE)[0]


def first_names(code, prefix):
    """The name that follows each `prefix::`, or each name in `prefix::{a::b, c}`."""
    for found in re.finditer(rf"(?<![\w:$]){prefix}::(\w+|\{{[^;]*)", code):
        tree = found[1].removeprefix("{")
        while (flat := re.sub(r"\{[^{}]*\}", "", tree)) != tree:
            tree = flat
        yield from re.findall(r"(?:^|,)\s*(\w+)", tree)


def imports(crate):
    """For each top-level module, the others that it uses. A re-export counts as its module."""
    source = crate / "src"
    root = code_of(next(path for path in (source / "lib.rs", source / "main.rs") if path.exists()))
    modules = set(re.findall(r"\bmod (\w+);", root)) - {"tests"}
    owner = {module: module for module in modules}
    for module, rest in re.findall(r"\buse (?:crate::)?(\w+)::([^;]*);", root):
        if module in modules:
            owner = dict.fromkeys(re.findall(r"\w+", rest), module) | owner
    graph = {module: set() for module in modules}
    for path in source.rglob("*.rs"):
        parts = path.relative_to(source).with_suffix("").parts
        if parts[0] in modules and parts[-1] != "tests":
            up = "::".join(["super"] * (len(parts) - (parts[-1] == "mod")))
            names = first_names(code_of(path), f"(?:crate|{up})")
            graph[parts[0]] |= {owner[name] for name in names if name in owner}
    return graph


def largest_cycle(graph):
    """The largest set of modules that all reach each other."""
    reach = {module: {module} | used for module, used in graph.items()}
    for through in graph:
        for reached in reach.values():
            if through in reached:
                reached |= reach[through]
    cycles = ({other for other in reach[module] if module in reach[other]} for module in graph)
    return max(cycles, key=len, default=set())


def test_a_cycle_is_found_through_groups_and_re_exports(tmp_path):
    files = {
        "lib.rs": "mod a; mod b; mod c; mod d; pub use a::{First, Second};",
        "a.rs": "use crate::{b::{X, d}, Other};",
        "b/mod.rs": "fn f() { super::c::g() } // crate::d",
        "c.rs": "use crate::Second;",
        "d.rs": "use crate::a;",
    }
    for name, code in files.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_text(code)
    assert largest_cycle(imports(tmp_path)) == {"a", "b", "c"}


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: crate.name)
def test_few_modules_import_each_other(crate):
    assert len(largest_cycle(imports(crate))) <= LARGEST_CYCLE


def test_no_crate_depends_on_a_higher_folder():
    layer = {
        crate.name: LAYERS.index(crate.parent.name)
        for crate in CRATES
        if crate.parent.name != "guest"
    }
    for crate in CRATES:
        used = tomllib.loads((crate / "Cargo.toml").read_text()).get("dependencies", {})
        highest = layer.get(crate.name, LAYERS.index("compute"))
        assert [name for name in used if layer.get(name, 0) > highest] == [], crate.name


def test_the_architecture_page_names_every_crate_and_opens_each_file_once():
    page = (ROOT / "docs/reference/architecture.md").read_text()
    assert [crate.name for crate in CRATES if f"`{crate.name}`" not in page] == []
    files = re.findall(r"`(\S+\.rs)`", page)
    assert len(files) == len(set(files)) > 0
    assert [file for file in files if not (ROOT / file).is_file()] == []
