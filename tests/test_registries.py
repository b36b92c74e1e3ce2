"""`vm push`, `vm pull` and `pull oci://`, against a real registry."""

import json
import os
import subprocess
import time
from email.utils import formatdate

import pytest

import ggufs
import registries
from archives import Archive
from registries import BASIC, PASSWORD, REFRESH_TOKEN, USER, docker_config, proxy
from shipping import TEMPLATE, environment, stored

CHUNK = 32 << 20


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with registries.registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def large(empty_home, model_file):
    """A home whose VM `smol` has the real model, which takes four chunks."""
    home = empty_home()
    home.run("vm", "create", "smol", "--model", model_file)
    return home


@pytest.fixture
def fresh(tmp_path):
    """A registry that has nothing to mount."""
    with registries.registry(tmp_path / "registry") as registry:
        yield registry


def skopeo(source, destination):
    flags = "--insecure-policy copy --quiet --src-tls-verify=false --dest-tls-verify=false"
    subprocess.run(["skopeo", *flags.split(), source, destination], check=True)


def uploaded(server):
    return sum(len(it.body) for it in server.seen if "/blobs/uploads/" in it.path)


def is_weights(request, model_file):
    return request.command == "GET" and request.path.endswith(model_file.stem.replace("-", ":"))


def test_an_environment_moves_by_digest_and_nothing_is_sent_twice(maker, registry, empty_home):
    home = empty_home()
    with proxy(registry) as server:
        pinned = maker.run("vm", "push", "prod", f"{server.host}/team/prod:v1").stdout.strip()
        assert pinned.startswith(f"{server.host}/team/prod@sha256:")
        assert home.json("vm", "pull", pinned)["digest"] == pinned.partition("@")[2]
        assert environment(home) == environment(maker)

        server.seen.clear()
        maker.run("vm", "push", "prod", f"{server.host}/team/prod:v2")
        home.run("vm", "push", "prod", f"oci://{server.host}/other/prod")
        assert uploaded(server) == 0
        home.run("vm", "pull", f"{server.host}/other/prod", "--as", "copy")
        assert sum(it.sent for it in server.seen) < 10_000

    error = home.run("vm", "pull", f"{registry.host}/team/prod:v3", status=1).stderr
    assert f"there is no {registry.host}/team/prod:v3" in error
    for reference, words in [
        ("team/prod", "must start with the registry's host"),
        (f"{registry.host}/Team", "lower case"),
        (pinned, "takes a tag"),
    ]:
        assert words in maker.run("vm", "push", "prod", reference, status=1).stderr


def test_skopeo_copies_both_ways(maker, exported, registry, empty_home, tmp_path):
    pulled, imported = empty_home(), empty_home()
    skopeo(f"oci-archive:{exported}", f"docker://{registry.host}/copied:v1")
    first = pulled.json("vm", "pull", f"{registry.host}/copied:v1")
    pushed = maker.json("vm", "push", "prod", f"{registry.host}/pushed:v1")
    skopeo(f"docker://{pushed['reference']}", f"oci-archive:{tmp_path}/copy.tar")
    second = imported.json("vm", "import", tmp_path / "copy.tar")
    assert first["digest"] == pushed["digest"] == second["digest"]
    assert environment(pulled) == environment(maker) == environment(imported)


def test_a_model_is_pulled_alone(maker, registry, empty_home):
    home, name = empty_home(), f"oci://{registry.host}/alone"
    maker.run("vm", "push", "prod", name)
    assert "`nearmetal vm pull` takes all" in home.run("pull", name).stderr
    (model,) = home.json("ls")
    assert (model["name"], len(model["shards"])) == (f"{name}:latest", 3)
    assert len(list((home.path / "models/blobs").iterdir())) == 4
    assert model["projector"]
    home.run("pull", f"{name}@{model['origin']['revision']}", "--as", "short")
    home.run("rm", name)
    assert [it["name"] for it in home.json("ls")] == ["short"]
    by_digest = f"{name}@{model['origin']['revision']}"
    assert "is stored as short" in home.run("rm", by_digest, status=1).stderr


@pytest.mark.parametrize("kind", ["docker", "modelpack"])
def test_other_tools_models_are_read(kind, registry, empty_home, tmp_path):
    ggufs.write_decoder(tmp_path / "m.gguf", "llama")
    ggufs.write_projector(tmp_path / "mmproj-f16.gguf", 128)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    for other in ("LICENSE", "a_tool_use.jinja", "mmproj-bf16.gguf"):
        (tmp_path / other).write_text("Not needed")
    archive, home = Archive(), empty_home()
    for file, docker, modelpack in [
        ("LICENSE", "license", "doc"),
        ("mmproj-f16.gguf", "mmproj", "weight"),
        ("m.gguf", "gguf.v3", "weight"),
        ("chat_template.jinja", "chat.template.jinja", "weight.config"),
        ("a_tool_use.jinja", "license", "weight.config"),
        ("mmproj-bf16.gguf", "license", "weight"),
    ]:
        layer = archive.add(f"application/vnd.docker.ai.{docker}", (tmp_path / file).read_bytes())
        if kind == "modelpack":
            layer["mediaType"] = f"application/vnd.cncf.model.{modelpack}.v1.raw"
            layer["annotations"] = {"org.cncf.model.filepath": file}
        archive.manifest["layers"].append(layer)
    config = "docker.ai.model.config.v0.1" if kind == "docker" else "cncf.model.config.v1"
    archive.manifest["config"] = archive.add(f"application/vnd.{config}+json", b"{}")
    reference = f"{registry.host}/ai/{kind}:Q4"
    skopeo(f"oci-archive:{archive.write(tmp_path / 'a.tar')}", f"docker://{reference}")

    with home.serve(f"oci://{reference}", "--driver", "process", "--ctx", "256") as server:
        server.greedy("Hi", 2, model=f"oci://{reference}")
        assert "multimodal" in server.openai.models.retrieve(f"oci://{reference}").capabilities
    digest = home.json("vm", "pull", reference)["digest"]
    assert (home.path / home.json("vm", "show", kind)["template"]["path"]).read_text() == TEMPLATE
    assert not home.json("vm", "pull", f"{registry.host}/ai/{kind}@{digest}")["changed"]
    assert "--as NAME" in home.run("vm", "import", tmp_path / "a.tar", status=1).stderr

    archive.manifest["layers"] = [archive.add("application/vnd.docker.ai.safetensors", b"weights")]
    skopeo(f"oci-archive:{archive.write(tmp_path / 'a.tar')}", f"docker://{reference}-no")
    assert "ai.safetensors" in home.run("pull", f"oci://{reference}-no", status=1).stderr


def test_a_password_comes_from_docker_over_tls(maker, empty_home, tmp_path):
    (tmp_path / "htpasswd").write_text(registries.HTPASSWD)
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}
    tls, home = registries.certificate(tmp_path), empty_home()
    helper = tmp_path / "docker-credential-test"
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper.write_text(f"#!/bin/sh\ncat >/dev/null\necho '{answer}'\n")
    helper.chmod(0o755)
    with registries.registry(tmp_path / "registry", auth, tls) as registry:
        reference = f"{registry.host}/private:v1"

        def env(**config):
            more = {"SSL_CERT_FILE": tls["certificate"], "PATH": f"{tmp_path}:{os.environ['PATH']}"}
            return docker_config(tmp_path / "docker", **config) | more

        assert "certificate" in maker.run("vm", "push", "prod", reference, status=1).stderr
        for config, words in [
            ({}, "has no credentials for it; run `docker login"),
            ({"auths": {registry.host: {"username": USER, "password": "wr0ng"}}}, "of ada were"),
            ({"credsStore": "absent"}, "cannot be run"),
            ({"auths": []}, "not the JSON"),
        ]:
            error = maker.run("vm", "push", "prod", reference, status=1, env=env(**config)).stderr
            assert words in error
            assert "wr0ng" not in error
        maker.run("vm", "push", "prod", reference, env=env(auths={registry.host: {"auth": BASIC}}))
        assert "denies access" in home.run("vm", "pull", reference, status=1, env=env()).stderr
        home.run("vm", "pull", reference, env=env(credHelpers={registry.host: "test"}))
    assert environment(home) == environment(maker)


def test_a_redirect_takes_no_manifest_and_no_upload_out_of_tls(
    maker, registry, empty_home, tmp_path
):
    def redirect(request):
        return request.answer(307, {"Location": f"{plain.url}{request.path}"})

    maker.run("vm", "push", "prod", f"{registry.host}/plain")
    tls = registries.certificate(tmp_path)
    env = {"SSL_CERT_FILE": tls["certificate"]}
    with proxy(registry) as plain, proxy(None, redirect, tls) as front:
        pull = empty_home().run("vm", "pull", f"{front.host}/plain", status=1, env=env)
        push = maker.run("vm", "push", "prod", f"{front.host}/other", status=1, env=env)
    assert "has no TLS" in pull.stderr
    assert "has no TLS" in push.stderr
    assert {it.command for it in plain.seen} == {"GET", "HEAD"}


def test_tokens_are_fetched_and_renewed_and_follow_no_redirect(maker, empty_home, tmp_path):
    with (
        registries.registry_with_tokens(tmp_path / "registry") as registry,
        proxy(registry) as server,
    ):
        login = docker_config(tmp_path / "a", auths={server.host: {"auth": BASIC}})
        identity = docker_config(
            tmp_path / "b", auths={server.host: {"identitytoken": REFRESH_TOKEN}}
        )
        nobody = docker_config(tmp_path / "c")
        private, public = f"{server.host}/private:v1", f"{server.host}/public/prod:v1"
        assert "denies" in maker.run("vm", "push", "prod", public, status=1, env=nobody).stderr
        maker.run("vm", "push", "prod", private, env=login)
        server.seen.clear()
        maker.run("vm", "push", "prod", public, env=identity)
        assert uploaded(server) == 0
        empty_home().run("vm", "pull", public, env=nobody)
        assert "denies" in empty_home().run("vm", "pull", private, status=1, env=nobody).stderr

        def serve_blob(request):
            return request.answer(200, body=registry.blob(request.path[1:]).read_bytes())

        def expire_and_redirect(request):
            digest = request.path.partition("/blobs/")[2]
            if digest and digest not in expired:
                # The HEAD that follows the refused GET is the last that has the old token.
                expired.update([digest] if request.command == "HEAD" else [])
                del request.headers["Authorization"]
            elif digest and request.command == "GET":
                return request.answer(307, {"Location": f"{cdn.url}/{digest}"})
            return False

        expired, home = set(), empty_home()
        with proxy(None, serve_blob) as cdn:
            server.fault = expire_and_redirect
            home.run("vm", "pull", private, env=login)
        assert environment(home) == environment(maker)
        assert [it.headers["Authorization"] for it in cdn.seen] == [None] * len(expired)


@pytest.mark.slow
def test_an_upload_waits_as_asked_and_resumes(large, fresh, model_file):
    def fault(request):
        if request.command != "PATCH":
            return False
        times.append(time.monotonic())
        if len(times) == 2:
            return request.answer(429, {"Retry-After": formatdate(time.time() + 2, usegmt=True)})
        return len(times) > 3 and request.answer(503)

    times = []
    with proxy(fresh, fault) as server:
        reference = f"{server.host}/smol:v1"
        error = large.run("vm", "push", "smol", reference, status=1).stderr
        assert "Uploading model.gguf: 60%" in error
        assert "status 503" in error
        assert times[2] - times[1] >= 1
        server.seen.clear()
        server.fault = lambda _: False
        assert "Resuming" in large.run("vm", "push", "smol", reference).stderr
        assert 0 <= uploaded(server) - (model_file.stat().st_size - 2 * CHUNK) < 10_000
    assert fresh.blob(model_file.stem.replace("-", ":")).read_bytes() == model_file.read_bytes()


@pytest.mark.parametrize("case", ["no chunks", "lost answer", "dropped chunk", "no status"])
def test_an_upload_that_cannot_resume_begins_anew(case, large, fresh, model_file):
    def fault(request):
        is_second = [it.command for it in server.seen].count("PATCH") == 2
        match request.command, case:
            case "PATCH", "no chunks":
                return request.answer(405)
            case "PATCH", "lost answer" | "no status" if is_second:
                return request.forward(limit=0)
            case "PATCH", "dropped chunk" if is_second:
                return request.answer(201, {"Location": request.path, "Range": f"0-{CHUNK - 1}"})
            case "GET", "no status" if "/uploads/" in request.path:
                return request.answer(500)
        return False

    with proxy(fresh, fault) as server:
        large.run("vm", "push", "smol", f"{server.host}/smol:v1")
    assert fresh.blob(model_file.stem.replace("-", ":")).read_bytes() == model_file.read_bytes()


def test_a_download_resumes_and_a_damaged_one_leaves_nothing(large, fresh, model_file, empty_home):
    pushed = large.json("vm", "push", "smol", f"{fresh.host}/smol:v1")

    def break_off(request):
        if not is_weights(request, model_file):
            return False
        start = int((request.headers["Range"] or "=0-").split("=")[1].rstrip("-"))
        return request.forward(limit=CHUNK) if start < 2 * CHUNK else request.answer(404)

    home = empty_home()
    with proxy(fresh, break_off) as server:
        reference = f"{server.host}/smol@{pushed['digest']}"
        assert "Downloading model.gguf: 60%" in home.run("vm", "pull", reference, status=1).stderr
        assert home.json("vm", "ls") == []
        server.fault = lambda _: False
        home.run("vm", "pull", reference)
        assert (
            sum(it.sent for it in server.seen if is_weights(it, model_file))
            == model_file.stat().st_size
        )
        assert environment(home, "smol") == environment(large, "smol")

        home, data = empty_home(), model_file.read_bytes()
        for body, words in [
            (data[:-1] + b"?", "should have the digest"),
            (data + b"?", "more than"),
        ]:
            server.fault = lambda it, body=body: (
                is_weights(it, model_file) and it.answer(200, body=body)
            )
            for command in [("vm", "pull", reference), ("pull", f"oci://{reference}")]:
                assert words in home.run(*command, status=1).stderr
                assert stored(home) == []
        manifest = json.loads(fresh.blob(pushed["digest"]).read_bytes())
        manifest["layers"][0]["size"] += 1
        server.fault = lambda it: (
            "/manifests/" in it.path and it.answer(200, body=json.dumps(manifest).encode())
        )
        assert "manifest says" in home.run("vm", "pull", f"{server.host}/smol", status=1).stderr
        other = fresh.blob(pushed["digest"]).read_bytes() + b" "
        server.fault = lambda it: "/manifests/" in it.path and it.answer(200, body=other)
        assert (
            f"should have the digest {pushed['digest']}"
            in home.run("vm", "pull", reference, status=1).stderr
        )
