"""The pages that are made from the code. `make docs` writes them again."""

import os
import re

import anyio
import pytest

from harness import MODEL, ROOT
from test_mcp import over_stdio

from . import structs

CLI = "tools/nearmetal/src/commands"
# A section's title, its struct, and that struct's file.
OUTPUTS = [
    ("ps", "Status", "vm/fleet/src/status.rs"),
    ("vm ls, vm show", "Row", f"{CLI}/serving/named/show.rs"),
    ("vm snapshots", "Tag", "vm/fleet/src/tags.rs"),
    ("ls, pull", "Model", "data/models/src/model.rs"),
    ("show", "Description", f"{CLI}/store/show.rs"),
    ("remote ls", "Remote", "data/home/src/remote.rs"),
    ("key ls", "Row", f"{CLI}/clients/key.rs"),
    ("requests", "Row", "serve/ledger/src/row.rs"),
    ("usage", "Row", "serve/ledger/src/report.rs"),
    ("eval", "Report", "tools/eval/src/run/report.rs"),
    ("plan", "Report", f"{CLI}/sizing/plan/mod.rs"),
    ("doctor", "Report", "tools/doctor/src/report.rs"),
    ("bench", "Report", "tools/bench/src/report.rs"),
    ("bench, for an embedder or a reranker", "RetrievalReport", "tools/bench/src/retrieval.rs"),
    ("bench compare", "Speeds", "tools/bench/src/report.rs"),
]
STRUCTS = {title: structs.find(name, ROOT / "crates" / file) for title, name, file in OUTPUTS}


def check(name, text):
    page = ROOT / "docs/reference" / name
    if os.environ.get("NEARMETAL_WRITE_DOCS"):
        page.write_text(text)
    assert page.read_text() == text, "run `make docs`"


def table(header, rows):
    rows = [header, ["---"] * len(header), *([f"`{key}`", *rest] for key, *rest in rows)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


@pytest.mark.parametrize("page", ["commands", "fields"])
def test_a_page_is_what_the_program_prints(home, page):
    check(f"{page}.md", home.run("internal", page).stdout)


def test_the_page_of_json_has_each_struct():
    text = (
        "# JSON output\n\nThis page is generated from the types that `--json` prints. "
        "A command that lists things prints a list of them.\n"
        "Ratios are fractions, and what was not measured is null.\n"
    )
    for title, struct in STRUCTS.items():
        rows = structs.rows(struct, described={})
        text += f"\n## {title}\n\n" + table(["key", "type", "meaning"], rows)
    check("json.md", text)


def paths(value, prefix=""):
    """The dotted path of each key in some JSON, through lists too."""
    if isinstance(value, list):
        return {path for item in value for path in paths(item, prefix)}
    found = value.items() if isinstance(value, dict) else []
    return {path for key, it in found for path in [prefix + key, *paths(it, f"{prefix}{key}.")]}


@pytest.mark.parametrize(
    "command",
    [("ps",), ("show", MODEL), ("requests",), ("usage", "--total"), ("plan", MODEL), ("doctor",)],
    ids=lambda command: command[0],
)
def test_real_output_has_no_key_that_the_page_lacks(vm, command):
    vm.greedy("Hello", 1)
    printed = paths(vm.home.json(*command))
    assert printed
    assert printed - {key for key, *_ in structs.rows(STRUCTS[command[0]])} == set()


def test_the_page_of_config_toml_has_each_key():
    config = structs.find("Config", ROOT / "crates/data/home/src/config.rs")
    rows = [(structs.key_of(it), structs.doc_of(it)) for it in config.members()]
    assert all(meaning for _, meaning in rows)
    text = (
        "# config.toml\n\nThis page is generated from the type that holds the file. "
        "The file is in `NEARMETAL_HOME`, and is read when a command starts.\n"
        "Every key is optional, and a wrong key or value is named with its line.\n\n"
    )
    check("config.md", text + table(["key", "meaning"], rows))


def test_the_page_of_metrics_has_each_metric(vm):
    vm.greedy("Hello", 2)
    family = r"^# HELP (\w+) (.*)\n# TYPE \w+ (\w+)\n(.*)"
    rows = []
    for name, meaning, kind, sample in re.findall(family, vm.http.get("/metrics").text, re.M):
        labels = [f"`{it}`" for it in re.findall(r'(\w+)="', sample) if it != "le"]
        rows.append((name, kind, ", ".join(labels), meaning))
    text = (
        "# Metrics\n\nThis page is generated from `/metrics`, which is Prometheus text. "
        "Counts begin when the gateway starts.\n"
        "Once keys exist, give Prometheus one with `--monitor`, as its `authorization`.\n\n"
    )
    check("metrics.md", text + table(["metric", "type", "labels", "meaning"], sorted(rows)))


def test_the_page_of_mcp_tools_has_each_tool(vm):
    async def tools():
        async with over_stdio(vm) as client:
            return (await client.list_tools()).tools

    def line(text):
        return " ".join(text.split())

    text = (
        "# MCP tools\n\nThis page is generated from the server's list of tools. "
        "[The MCP server](clients.md#the-mcp-server) says who may call them.\n"
    )
    for tool in anyio.run(tools):
        text += f"\n## {tool.name}\n\n{line(tool.description)}\n"
        required = tool.input_schema.get("required", [])
        rows = [
            (name, "yes" if name in required else "", line(it.get("description", "")))
            for name, it in tool.input_schema.get("properties", {}).items()
        ]
        if rows:
            text += "\n" + table(["argument", "required", "meaning"], rows)
        if keys := (tool.output_schema or {}).get("properties"):
            text += f"\nIt returns {', '.join(f'`{key}`' for key in keys)}.\n"
    check("mcp-tools.md", text)
