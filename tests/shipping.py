"""Fixtures for the tests of archives and registries."""

import pytest

import ggufs
from harness import Home

SYSTEM = "Answer as a pirate would. «é»\n"
TEMPLATE = "{% for it in messages %}## {{ it.role }}\n{{ it.content }}\n{% endfor %}## assistant\n"
SETTINGS = ("--ctx", "256", "--parallel", "2", "--threads", "1", "--", "--repeat-penalty", "1.5")


@pytest.fixture(scope="session")
def empty_home(tmp_path_factory, cache):
    """Makes homes that share no store."""
    return lambda: Home(tmp_path_factory.mktemp("other home, é"), cache)


@pytest.fixture(scope="session")
def maker(empty_home):
    """A home whose VM `prod` has every kind of part, from files that are now gone."""
    home = empty_home()
    folder = home.path / "my files"
    folder.mkdir()
    for name in ("whole", "small"):
        ggufs.write_decoder(folder / f"{name}.gguf", "llama")
    ggufs.split(folder / "whole.gguf", folder / "big.gguf", 3)
    ggufs.write_projector(folder / "mmproj.gguf", 128)
    lora = ggufs.write_lora(folder / "pirate.gguf", folder / "whole.gguf")
    (folder / "chat.jinja").write_text(TEMPLATE)
    home.run("pull", folder / "big-00001-of-00003.gguf", "--projector", folder / "mmproj.gguf")
    parts = ("--system", SYSTEM, "--template", folder / "chat.jinja", "--lora", lora)
    parts += ("--draft", folder / "small.gguf")
    home.run("vm", "create", "prod", "--model", "big", "--autostart", *parts, *SETTINGS)
    for file in folder.iterdir():
        file.unlink()
    return home


@pytest.fixture(scope="session")
def exported(maker):
    path = maker.path / "prod é.tar"
    maker.run("vm", "export", "prod", path)
    return path


def environment(home, name="prod"):
    """What `vm show` says of a VM, but for its home's path and how it is served."""
    shown = home.run("vm", "show", name, "--json").stdout.replace(str(home.path), "HOME")
    return [it for it in shown.splitlines() if not it.startswith(('  "name"', '  "autostart"'))]


def stored(home):
    """The files of a home's models and VMs."""
    found = (it for top in ("models", "vms") for it in (home.path / top).rglob("*"))
    return sorted(
        it for it in found if it.is_file() and it.parent.name not in ("locks", "registries")
    )
