"""/metrics under promtool, and the dashboard in Chromium.

The screenshots are left in target/screenshots.
"""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from clients import add_key, bearer, broken_ledger, chat, program
from harness import MODEL, NAME, QUESTION, ROOT, wait_until

MARKUP = '<img src=x onerror="alert(1)"> \\'
NONZERO = re.compile("^[0.]*[1-9]")
LONG_TAGS = [f"n8n:workflow/{'customer-support-' * 8}{end}" for end in ("triage", "summary")]
BAD_FLAG = "--no-such-flag"
REFUSALS = 201
PHONE = {"width": 390, "height": 800}

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def keyed(new_home):
    """A gateway with a running, a failed, a stopped and a damaged VM, and the keys to it.

    The client n8n made three requests, and then another client was refused many times.
    """
    home = new_home()
    keys = {name: add_key(home, name) for name in ("n8n", MARKUP)}
    keys["monitor"] = add_key(home, "prometheus", "--monitor")
    keys["admin"] = add_key(home, "ops", "--admin")
    settings = ["--driver", "process", "--ctx", "256"]
    home.run("vm", "create", "Broken", "--model", MODEL, *settings, "--", "--jinja")
    record = home.path / "vms/broken/vm.json"
    record.write_text(record.read_text().replace("--jinja", BAD_FLAG))
    home.run("vm", "create", "Resting", "--model", MODEL, *settings)
    (home.path / "vms/damaged").mkdir()
    (home.path / "vms/damaged/vm.json").write_text("{")
    with home.serve(MODEL, *settings) as server:

        def send(name, model, tag):
            headers = bearer(keys[name]) | {"X-Nearmetal-Tag": tag, "X-Request-Id": f"to-{model}"}
            body = {"model": model, "messages": QUESTION}
            return server.http.post("/v1/chat/completions", json=body, headers=headers).status_code

        for name in ("n8n", "n8n", MARKUP):
            chat(server, keys[name], tag=name).raise_for_status()
        assert send("n8n", "Broken", "n8n") == 502
        for number in range(REFUSALS):
            assert send(MARKUP, "none", LONG_TAGS[number % 2]) == 404
        yield server, keys


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = program("chromium", "chromium-browser", "google-chrome")
        # The page must work offline, and the browser has no business elsewhere either.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[offline])


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, or the page's own policy has to block something."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert faults == []


def screenshot(page, name):
    page.screenshot(path=ROOT / f"target/screenshots/{name}.png", full_page=True)


def log_in(page, key):
    page.get_by_label("Enter a key").fill(key)
    page.get_by_role("button", name="Open").click()


def open_as(page, server, key):
    page.goto(server.url)
    log_in(page, key)
    expect(page.locator("#link")).to_have_text("live")


def cell(page, table, row, title):
    rows = page.locator(f"#{table} tbody", has_text=row)
    return rows.locator(f'td[data-title="{title}"]')


def state(server, key):
    return server.http.get("/dashboard/state", headers=bearer(key)).json()


def ask(page, prompt, tokens):
    """Sends a prompt from the page, whose answer is then exactly that long."""

    def fix_length(route):
        length = {"max_tokens": tokens, "ignore_eos": True}
        route.continue_(post_data=route.request.post_data_json | length)

    page.route("**/v1/chat/completions", fix_length, times=1)
    expect(page.get_by_label("Target")).to_have_value(NAME)
    page.get_by_label("Try a prompt").fill(prompt)
    page.keyboard.press("Enter")


def test_metrics_pass_promtool_and_count_what_was_done(keyed):
    server, keys = keyed
    text = server.http.get("/metrics", headers=bearer(keys["monitor"])).text
    check = [program("promtool"), "check", "metrics"]
    subprocess.run(check, input=text, text=True, check=True)
    labels = f'client="n8n",vm="{NAME}"'
    assert f"nearmetal_output_tokens_total{{{labels}}} 6\n" in text
    assert f"nearmetal_first_token_seconds_count{{{labels}}} 2\n" in text
    assert f'nearmetal_vm_state{{state="running",vm="{NAME}"}} 1\n' in text
    assert 'nearmetal_vm_state{state="stopped",vm="Resting"} 1\n' in text
    (read,) = [vm["device"]["bytes_read"] for vm in server.home.json("ps") if vm["name"] == NAME]
    assert f'nearmetal_vm_read_bytes_total{{vm="{NAME}"}} {read}\n' in text
    assert "onerror" in text


@pytest.mark.parametrize("streams", [True, False])
def test_metrics_follow_the_kv_cache_while_a_request_runs_and_after(home, streams):
    def read():
        series = r'^nearmetal_vm_kv_cache_(\w+)\{(?:state="(\w+)")?.*\} (\S+)$'
        found = re.findall(series, server.http.get("/metrics").text, re.MULTILINE)
        return {state or name: float(value) for name, state, value in found}

    with home.serve(MODEL, "--driver", "process", "--ctx", "4096", "--parallel", "2") as server:
        empty = {"capacity_tokens": 8192, "usage_ratio": 0, "active": 0, "idle": 0}
        assert read() == empty
        server.greedy([100] * 30, 5)
        assert read() == empty | {"idle": 35}
        with server.meanwhile({"prompt": [200] * 40, "ignore_eos": True, "stream": streams}):
            busy = wait_until(
                lambda: (now := read())["active"] > 45 and now, "the request's tokens"
            )
        assert (busy["usage_ratio"], busy["idle"]) == (busy["active"] / 8192, 35)
        after = wait_until(lambda: (now := read())["active"] == 0 and now, "the request's end")
        assert after["idle"] >= 35 + busy["active"]


@pytest.mark.parametrize(
    "path", ["/metrics", "/dashboard/state", "/dashboard/usage?by=client&since=1h"]
)
def test_an_ordinary_key_sees_no_other_client(keyed, path):
    server, keys = keyed
    assert server.http.get(path).status_code == 401
    text = server.http.get(path, headers=bearer(keys["n8n"])).text
    assert "n8n" in text
    assert "onerror" not in text


def test_only_an_admin_sees_a_log_line_or_a_host_path(keyed):
    server, keys = keyed
    with broken_ledger(server.home):
        server.http.post("/v1/completions", json={"model": "none"}, headers=bearer(keys["n8n"]))
        for name in ("admin", "monitor", "n8n"):
            paths = ["/metrics", "/dashboard/state", "/dashboard/usage?by=target&since=1h"]
            text = "".join(server.http.get(path, headers=bearer(keys[name])).text for path in paths)
            secrets = [BAD_FLAG, "vms/damaged/vm.json", "ledger.sqlite", server.home.path.name]
            assert [secret in text for secret in secrets] == [name == "admin"] * 4, name


def test_a_key_sees_the_vms_that_it_may_use_by_any_of_their_names(keyed):
    server, _ = keyed
    targets = ["--target", "RESTING:latest", "--target", MODEL]
    added = server.home.run("key", "add", "narrow", *targets)
    assert added.stderr == ""
    key = added.stdout.strip()
    metrics = server.http.get("/metrics", headers=bearer(key)).text
    assert set(re.findall(r'^nearmetal_vm_state.*vm="(.*)"', metrics, re.M)) == {NAME, "Resting"}
    assert [vm["name"] for vm in state(server, key)["vms"]] == [NAME, "Resting"]


def test_every_vm_has_a_row_and_a_running_one_is_preselected(keyed, page):
    server, keys = keyed
    # The gateway lists its own target first, which would hide a choice by the order alone.
    models = server.http.get("/v1/models", headers=bearer(keys["admin"])).json()["data"]
    models.sort(key=lambda model: model["id"])
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    open_as(page, server, keys["admin"])
    expect(page.locator("#vms td:first-child[data-title]")).to_have_text(
        ["Broken", NAME, "Resting", "damaged"]
    )
    expect(page.locator("#vms .badge")).to_have_text(["failed", "running", "stopped", "failed"])
    expect(page.locator("#vms tbody").first).to_contain_text(BAD_FLAG)
    expect(page.get_by_label("Target")).to_have_value(NAME)
    expect(cell(page, "usage", MARKUP, "Errors")).to_have_text(str(REFUSALS))
    expect(page.locator("#latency")).to_have_text(NONZERO)
    screenshot(page, "admin")


def test_a_quiet_key_sees_its_own_latest_requests(keyed, page):
    server, keys = keyed
    open_as(page, server, keys["n8n"])
    rows = page.locator("#recent tbody", has_text=re.compile("n8nn8n"))
    expect(rows.locator(".badge")).to_have_text(["failed", "ok", "ok"])
    expect(page.locator("#latency")).to_have_text(NONZERO)


def test_a_request_has_its_id_its_error_and_its_times(keyed, page):
    server, keys = keyed
    open_as(page, server, keys["n8n"])
    failed = page.locator("#recent tbody", has_text="to-Broken")
    expect(failed.locator(".bad")).to_have_text(re.compile(r"^502 \w+"))
    expect(failed.locator(".log")).to_have_count(0)
    answered = page.locator("#recent .facts").last
    expect(answered).to_have_text(re.compile(r"^req_[0-9a-f]{24}.*prompt \d.*decode \d"))


def test_names_are_whole_and_in_view_with_their_figures(keyed, page):
    server, keys = keyed
    open_as(page, server, keys["monitor"])
    page.get_by_label("Group by").select_option("tag")
    for tag in LONG_TAGS:
        expect(cell(page, "usage", tag, "Name")).to_have_text(tag)
        expect(cell(page, "recent", tag, "Tag").first).to_have_text(tag)
    overflows = """() => [...document.querySelectorAll(".scroll, td")]
        .filter((it) => it.scrollWidth > it.clientWidth + 1).map((it) => it.id || it.textContent)"""
    for width in (1280, 1000, 820, 600, 320, PHONE["width"]):
        page.set_viewport_size(PHONE | {"width": width})
        assert page.evaluate(overflows) == [], width
    # The charts take a new width when they are next drawn.
    expect(page.locator("html")).to_have_js_property("scrollWidth", PHONE["width"])
    screenshot(page, "phone")


def test_an_answer_that_is_cut_says_so(keyed, page):
    server, keys = keyed
    open_as(page, server, keys["n8n"])
    ask(page, "word " * 205, 512)
    verdict = page.locator("#verdict")
    expect(verdict).to_contain_text("Cut off: the context is full")
    for finish, tokens, words in [
        ("length", 512, "^Cut off: this box asks for at most 512"),
        ("content_filter", 1, "^Cut off: content_filter"),
        (None, 1, "^Cut off: the stream ended"),
        ("stop", 512, "^512 tokens"),
    ]:
        choice = {"delta": {"content": "Hi"}, "finish_reason": finish}
        chunk = json.dumps({"choices": [choice], "usage": {"completion_tokens": tokens}})
        page.route(
            "**/v1/chat/completions",
            lambda route, _, chunk=chunk: route.fulfill(body=f"data: {chunk}\n\n"),
            times=1,
        )
        page.get_by_role("button", name="Send").click()
        expect(verdict).to_have_text(re.compile(words))


def test_a_mistyped_key_is_reported_where_none_is_needed(home, page):
    (home.path / "config.toml").write_text("allow_anonymous_loopback = true\n")
    key = add_key(home, "n8n")
    with home.serve() as server:
        page.goto(server.url)
        page.get_by_role("button", name="Use a key").click()
        log_in(page, key[1:])
        expect(page.locator("#login-error")).to_contain_text("not a key of this gateway")
        page.get_by_role("button", name="Go on without a key").click()
        expect(page.locator("#who")).to_have_text("Only anonymous")


def test_the_dashboard_follows_a_real_vm(vm, page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(vm.url)
    expect(page.locator("#vms tbody tr")).to_contain_text([re.compile(f"{NAME}runningqemu")])
    with vm.endless_stream():
        expect(page.locator("#speed")).to_have_text(NONZERO)
        expect(page.locator("#bandwidth")).to_have_text(NONZERO)
    ask(page, "Write a very long story.", 4000)
    expect(page.locator("#answer")).to_have_text(re.compile(r"\w"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#recent tbody").first).to_contain_text(re.compile("dashboard.*cancel"))
    expect(page.locator("#latency")).to_have_text(NONZERO)
    expect(page.locator("#usage")).to_contain_text("anonymous")
    screenshot(page, "light")
    assert all(url.startswith(vm.url) for url in urls)


def test_the_dashboard_asks_for_a_key_and_shows_names_as_text(keyed, page):
    server, keys = keyed
    page.emulate_media(color_scheme="dark")
    page.goto(server.url)
    log_in(page, "nm-wrong")
    expect(page.locator("#login-error")).to_contain_text("the key is wrong")
    screenshot(page, "login")
    log_in(page, keys["monitor"])
    expect(page.locator("#usage td:first-child")).to_have_text(["n8n", MARKUP])
    expect(page.locator("main img")).to_have_count(0)

    with broken_ledger(server.home):
        ask(page, "What is a virtual machine?", 20)
        expect(page.locator("#verdict")).to_contain_text(re.compile(r"20 tokens · [\d.]+ tok/s"))
        expect(page.locator("#alarm")).to_contain_text("The ledger is not being written")
        screenshot(page, "dark")
    expect(page.locator("#alarm")).to_be_hidden()

    page.set_viewport_size(PHONE)
    page.context.set_offline(True)
    expect(page.locator("#link")).to_have_text("offline")
    page.context.set_offline(False)
    expect(page.locator("#link")).to_have_text("live")
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("Enter a key")).to_be_visible()
