"""`vm export` and `vm import`."""

import gzip
import json
import struct
import tarfile
import zlib

import pytest

import ggufs
from archives import ROLE, Archive, member
from clients import add_key, bearer
from harness import QUESTION
from shipping import environment, stored

REPLACE = ("--as", "prod", "--replace")
SECRET = "The treasure lies under the old oak, nine paces from the well."


def chat(server, **more):
    body = {"model": "prod", "messages": QUESTION, "max_tokens": 8, "temperature": 0}
    answer = server.http.post("/v1/chat/completions", json=body | {"logprobs": True} | more).json()
    assert answer["usage"]["completion_tokens"] > 0, answer
    return answer["choices"][0]["logprobs"], answer["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def with_index(snapshot, change):
    """A snapshot whose index has been changed, and has the right checksum."""
    (offset,) = struct.unpack_from("<Q", snapshot, 16)
    index = json.loads(snapshot[offset:])
    change(index["manifest"])
    text = json.dumps(index).encode()
    return snapshot[:12] + struct.pack("<I", zlib.crc32(text)) + snapshot[16:offset] + text


def test_another_home_gives_the_same_text_and_gets_prompts_only_with_the_state(
    maker, exported, empty_home, tmp_path
):
    secret = {"messages": [{"role": "user", "content": SECRET}]}
    source, cold, warm = empty_home(), empty_home(), empty_home()
    source.run("vm", "import", exported)
    with maker.serve("prod") as server:
        expected = chat(server)[0]
    with source.serve("prod") as server:
        assert chat(server)[0] == expected
        secret_answer = chat(server, **secret)[0]
        source.run("vm", "snapshot", "prod", "warm")
    assert (
        "vm snapshot"
        in source.run("vm", "export", "prod", tmp_path / "x", "--state", status=1).stderr
    )
    key = add_key(source, "someone")
    plain, whole = tmp_path / "plain.tar", tmp_path / "whole.tar"
    source.run("vm", "export", "prod@warm", plain)
    source.run("vm", "export", "prod@warm", whole, "--state")
    assert Archive(plain).members == Archive(exported).members
    assert SECRET.encode() in whole.read_bytes()
    for private in (key, source.path.name, maker.path.name, source.cache.name, "my files"):
        assert private.encode() not in whole.read_bytes()
    assert whole.stat().st_mode & 0o077 == 0

    assert "left out" in cold.run("vm", "import", whole).stderr
    assert not list(cold.path.rglob("*.snapshot"))
    assert warm.json("vm", "import", whole, "--state")["state"]
    with warm.serve("prod") as server:
        answer, cached = chat(server, **secret)
        assert (answer, server.status()["resumed"]) == (secret_answer, True)
        assert cached > len(SECRET)
        # It is replaced while it serves, and another key finds none of the prompts.
        assert "it is serving" in warm.run("vm", "import", whole, "--state", *REPLACE).stderr
        server.http.headers.update(bearer(add_key(warm, "other")))
        assert chat(server, **secret) == (secret_answer, 0)

    for change, words in [
        (lambda it: it["state"]["guest"].update(private_bytes=1 << 50), "more memory"),
        (lambda it: it["state"]["guest"]["capacity"].update(parallel=0), "its slots"),
        (lambda it: it["state"]["contents"].update(tenants=["../../x"]), "an owner"),
        (lambda it: it["state"]["conditions"].update({"the engine": "other"}), "engine was other"),
    ]:
        archive, home = Archive(whole), empty_home()
        archive.replace("state", with_index(archive.read("state"), change))
        error = home.run("vm", "import", archive.write(plain), "--state", status=1).stderr
        assert words in error
        assert "without --state" in error
        assert stored(home) == []


def test_the_whole_record_travels_and_nothing_is_stored_twice(
    maker, exported, empty_home, tmp_path
):
    home = empty_home()
    first = home.json("vm", "import", exported)
    assert environment(home) == environment(maker)
    assert not home.json("vm", "show", "prod")["autostart"]
    files = {it: it.stat().st_ino for it in stored(home)}
    assert home.json("vm", "import", exported) == first | {"changed": False}
    home.run("vm", "import", exported, "--as", "copy")
    home.run("prune")
    assert set(stored(home)) - set(files) == {home.path / "vms/copy/vm.json"}
    assert files == {it: it.stat().st_ino for it in files}
    assert home.json("vm", "export", "prod", tmp_path / "again")["digest"] == first["digest"]
    assert (tmp_path / "again").read_bytes() == exported.read_bytes()

    home.run("vm", "set", "prod", "--system", "Mine", "--idle", "never", "--autostart")
    assert "--replace" in home.run("vm", "import", exported, status=1).stderr
    assert "--as" in home.run("vm", "import", exported, "--replace", status=2).stderr
    assert '`--system "Mine"`' in home.run("vm", "import", exported, *REPLACE).stderr
    assert environment(home) == environment(maker)
    assert home.json("vm", "show", "prod")["autostart"]
    home.run("vm", "undo", "prod")
    assert home.json("vm", "show", "prod")["system"] == "Mine"


def test_what_belongs_to_a_host_stays_there(exported, empty_home, engine, tmp_path):
    home, other, file = empty_home(), empty_home(), tmp_path / "native.tar"
    home.run("vm", "import", exported)
    home.run("vm", "set", "prod", "--driver", "native", "--engine", engine, "--force")
    warnings = home.run("vm", "export", "prod", file).stderr
    assert all(
        f"has {flag}, which stays" in warnings for flag in ("--driver", "--engine", "--force")
    )
    assert str(engine).encode() not in file.read_bytes()
    assert "the engine was" in other.run("vm", "import", file).stderr
    settings = other.json("vm", "show", "prod")["settings"]
    assert [settings[it] for it in ("driver", "engine", "kernels")] == ["qemu", None, "engine"]
    assert not home.json("vm", "import", file)["changed"]
    home.run("vm", "import", file, *REPLACE)
    assert home.json("vm", "show", "prod")["settings"] == settings
    home.run("vm", "set", "prod", "--", "--hf-token", "hf_secret")
    assert "--hf-token" in home.run("vm", "export", "prod", file, status=1).stderr
    assert b"hf_secret" not in file.read_bytes()


def test_an_export_replaces_only_an_archive(maker, exported, tmp_path):
    notes, old = tmp_path / "notes.txt", tmp_path / "old.tar"
    notes.write_text("Mine")
    assert "is no OCI archive" in maker.run("vm", "export", "prod", notes, status=1).stderr
    assert "a folder that exists" in maker.run("vm", "export", "prod", old / "x", status=2).stderr
    (tmp_path / "old.tar.nearmetal-partial").symlink_to(notes)
    maker.run("vm", "export", "prod", Archive().write(old))
    assert (notes.read_text(), old.read_bytes()) == ("Mine", exported.read_bytes())
    assert sorted(tmp_path.iterdir()) == [notes, old]


def test_an_archive_that_was_packed_again_is_read(maker, exported, empty_home, tmp_path):
    home, more = empty_home(), [(tarfile.TarInfo("./._index.json"), b"Finder's")]
    home.run("vm", "import", Archive(exported).write(tmp_path / "mac.tar", more, prefix="./"))
    assert environment(home) == environment(maker)


def special(name, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "index.json"
    return lambda archive, path: archive.write(path, [(info, b"")])


def changed(change):
    def write(archive, path):
        change(archive)
        archive.write(path)

    return write


def rewritten(change):
    return lambda archive, path: path.write_bytes(change(archive.write(path).read_bytes()))


def flipped(role):
    def flip(archive):
        data = bytearray(archive.read(role))
        data[-1] ^= 1
        archive.members[member(archive.layer(role)["digest"])] = data

    return changed(flip)


def setting(**settings):
    return changed(lambda it: it.set(**settings))


def without(role):
    return changed(lambda it: it.manifest["layers"].remove(it.layer(role)))


REFUSED = {
    "empty": (rewritten(lambda _: b""), "no oci-layout"),
    "no tar": (rewritten(lambda _: b"GGUF" * 1000), "no tar archive"),
    "compressed": (rewritten(gzip.compress), "decompress it"),
    "truncated": (rewritten(lambda it: it[: len(it) // 2]), "cut short"),
    "flipped weights": (flipped("adapter"), "should have the digest"),
    "flipped description": (flipped("description"), "should have the digest"),
    "flipped manifest": (rewritten(lambda it: it.replace(b"mmproj", b"MMproj")), "the digest"),
    "flipped config": (rewritten(lambda it: it.replace(b"diffIds", b"diffIDs")), "the digest"),
    "missing blob": (
        changed(lambda it: it.members.pop(member(it.layer("draft")["digest"]))),
        "no blobs/",
    ),
    "wrong size": (changed(lambda it: it.layer("model").update(size=1)), "manifest says 1"),
    "past the disk": (changed(lambda it: it.layer("model").update(size=2**64 - 1)), "no space"),
    "huge description": (changed(lambda it: it.describe(system="x" * 2**20)), "is over"),
    "huge manifest": (changed(lambda it: it.manifest.update(x="x" * 2**22)), "is over"),
    "huge name": (special("x" * 2**23), "headers are over"),
    "many layers": (
        changed(lambda it: it.manifest["layers"].extend([it.layer("model")] * 256)),
        "256 layers",
    ),
    "two adapters": (
        changed(lambda it: it.manifest["layers"].append(it.layer("adapter"))),
        "2 adapter",
    ),
    "newer layout": (
        changed(lambda it: it.members.update({"oci-layout": b'{"imageLayoutVersion": "2.0"}'})),
        "newer",
    ),
    "newer manifest": (changed(lambda it: it.manifest.update(schemaVersion=3)), "version 3"),
    "newer description": (
        changed(lambda it: it.describe(version=2, model=[])),
        "version 2, which is newer",
    ),
    "newer setting": (setting(turbo=True), '"turbo", which is newer'),
    "newer layer": (
        changed(lambda it: it.layer("draft")["annotations"].update({ROLE: "x"})),
        "newer",
    ),
    "parent": (special("../outside"), "leads out"),
    "absolute": (special("/outside"), "leads out"),
    "link": (special("link", tarfile.SYMTYPE), "is a link"),
    "twice": (special("./index.json"), "twice"),
    "digest as a path": (
        changed(lambda it: it.layer("model").update(digest="sha256:../x")),
        "damaged",
    ),
    "other hash": (changed(lambda it: it.layer("model").update(digest="md5:00")), "no SHA-256"),
    "name as a path": (changed(lambda it: it.describe(name="../x")), "--as NAME"),
    "escape in a name": (changed(lambda it: it.describe(lora="\x1b[2J")), "is no name"),
    "driver": (setting(driver="native"), "sets --driver"),
    "engine": (setting(engine="/tmp/engine"), "sets --engine"),
    "kernel": (setting(kernel="/etc/passwd"), "sets --kernel"),
    "force": (setting(force=True), "sets --force"),
    "no threads": (setting(threads=0), "threads is out of range"),
    "flag with a file": (setting(flags=["--grammar_file", "/etc/passwd"]), "can read no file"),
    "flag with a log": (setting(flags=["--log-file=/tmp/x"]), "--log-file"),
    "flag that ends it": (setting(flags=["--version"]), "without serving"),
    "flag with a model": (setting(flags=["--gpt-oss-20b-default"]), "names the model"),
    "long flag": (setting(flags=["--grammar", "x" * 200_000]), "are over"),
    "newer value": (setting(device="other"), "newer"),
    "unknown flag": (setting(flags=["--no-such-flag"]), "--no-such-flag"),
    "missing shard": (without("model"), "is shard 2 of 3"),
    "missing adapter": (without("adapter"), "lacks its adapter"),
    "no GGUF": (changed(lambda it: it.replace("draft", b"text" * 100)), "its draft/model.gguf"),
    "wrong adapter": (changed(lambda it: it.replace("adapter", it.read("draft"))), "no adapter"),
    "wrong template": (
        changed(lambda it: it.replace("template", b"{{ messages }}{% if")),
        "template",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_archive_is_refused_by_name_and_leaves_nothing(case, exported, empty_home, tmp_path):
    (write, words), home, path = REFUSED[case], empty_home(), tmp_path / "bad.tar"
    write(Archive(exported), path)
    error = home.run("vm", "import", path, status=1).stderr
    assert words in error
    assert "bad.tar" in error or words == "no space"
    assert "staging" not in error
    assert "\x1b" not in error
    assert (stored(home), list(tmp_path.iterdir())) == ([], [path])


@pytest.mark.slow
def test_a_template_that_never_ends_is_refused(exported, empty_home, tmp_path):
    archive, home, loop = Archive(exported), empty_home(), "{% for it in range(100000) %}"
    archive.replace("template", ("{{ messages }}" + loop * 3 + "{% endfor %}" * 3).encode())
    error = home.run("vm", "import", archive.write(tmp_path / "loop.tar"), status=1).stderr
    assert "the template: it did not finish within 60 s" in error
    assert stored(home) == []


def test_damage_is_found_in_a_file_that_the_store_has_and_mended_in_the_store(
    exported, empty_home, tmp_path
):
    home = empty_home()
    home.run("vm", "import", exported)
    flipped("adapter")(Archive(exported), tmp_path / "bad.tar")
    error = home.run("vm", "import", tmp_path / "bad.tar", "--as", "other", status=1).stderr
    assert "should have the digest" in error
    blob = home.path / home.json("vm", "show", "prod")["lora"]["path"]
    whole = blob.read_bytes()
    blob.chmod(0o600)
    blob.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    home.run("vm", "import", exported)
    assert blob.read_bytes() == whole


def test_a_model_of_the_same_name_is_not_taken_for_the_shipped_one(maker, exported, empty_home):
    home = empty_home()
    ggufs.write_decoder(home.path / "big.gguf", "qwen2")
    home.run("pull", home.path / "big.gguf")
    home.run("vm", "import", exported)
    assert environment(home) == environment(maker)
    assert "of a model" in home.run("vm", "import", exported, "--as", "big", status=1).stderr
