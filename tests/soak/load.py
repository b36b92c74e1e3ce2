"""The clients. Each has a key and a prompt of its own, and knows a lone server's answers."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx

from clients import add_key, bearer

from .site import STORED, VMS

TOKENS = 6
WORDS = "Paris Water Dogs Music Iron Bread Mars Snow Gold Chess Trees Bees Rome Fire Salt Ships"
HANG_S = 240
# What a request may be told while VMs and the gateway come and go.
TROUBLES = ("vm_failed", "starting", "queue_full", "out_of_memory", "shutting_down")
MANNERS = ["whole", "whole", "stream", "stream", "cancel", "impatient", "malformed"]
STREAMED = ("stream", "cancel")
# The longest list has more prompts than a VM has slots.
LIST_SIZES = [1] * 9 + [2, 2, 3, 5]
# Changes that spoil a good request. None stands for JSON that is cut off.
FLAWS = [
    None,
    {"prompt": None},
    {"prompt": []},
    {"prompt": ["Rome", {"text": "Salt"}]},
    {"prompt": ["Rome", [10**9]]},
    {"prompt": "1 " * 1000},
    {"max_tokens": "six"},
    {"temperature": "hot"},
    {"n": 0},
    {"n": 10**6},
    {"grammar": "root ::= ("},
]


class Reference(NamedTuple):
    prompt: str
    answer: str
    input_tokens: int


def references(site, count):
    prompts = [f"{word} 1 {word} 2 {word} 3 {word} 4 {word} 5" for word in WORDS.split()[:count]]
    with site.home.serve(STORED, "--driver", "process", "--ctx", "512") as alone:
        answers = [alone.complete(it, TOKENS).json() for it in prompts]
    known = [
        Reference(prompt, it["choices"][0]["text"], it["usage"]["prompt_tokens"])
        for prompt, it in zip(prompts, answers, strict=True)
    ]
    assert len({it.answer for it in known}) == count, f"two clients have the same answer: {known}"
    return known


class Refusal(Exception):
    """Holds the status and the body. The status of an error event is 200."""


class Request:
    """What a client asked for and what it got. Costs are pairs of input and output tokens."""

    def __init__(self, tag, vm, manner, references, epoch):
        self.tag, self.vm, self.manner, self.epoch = tag, vm, manner, epoch
        self.references, self.texts = references, [""] * len(references)
        self.outcome, self.usage, self.pieces = None, None, 0

    def __repr__(self):
        return f"request {self.tag} ({self.manner}, {len(self.texts)} prompts, to {self.vm})"

    def asked(self):
        return sum(it.input_tokens for it in self.references), TOKENS * len(self.references)

    def received(self):
        """At least: a piece of text may have several tokens."""
        begun = [it for it, text in zip(self.references, self.texts, strict=True) if text]
        return sum(it.input_tokens for it in begun), self.pieces

    def take(self, part):
        """Takes a whole answer, or an event of a stream."""
        for choice in part["choices"]:
            index = choice["index"]
            self.texts[index] += choice["text"]
            self.pieces += bool(choice["text"])
            assert self.references[index].answer.startswith(self.texts[index]), (self, self.texts)
        if usage := part.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]

    def verify(self):
        assert self.texts == [it.answer for it in self.references], (self, self.texts)
        assert self.usage == self.asked(), f"{self} used {self.usage}, not {self.asked()}"
        return "ok"


class Client:
    def __init__(self, site, number, known, seed):
        self.site, self.name, self.own, self.known = site, f"c{number}", known[number], known
        self.rng = random.Random(f"{seed} {number}")
        # A connection for each request, so that an idle gateway has none.
        limits = httpx.Limits(max_keepalive_connections=0)
        key = bearer(add_key(site.home, self.name))
        self.http = httpx.Client(timeout=HANG_S, limits=limits, headers=key, trust_env=False)
        self.requests = []

    def step(self):
        vm, manner = self.rng.choice(list(VMS)), self.rng.choice(MANNERS)
        # Or a short run could end before this client has once waited for an answer.
        if not any(request.outcome == "ok" for request in self.requests):
            manner = "whole"
        others = self.rng.sample(self.known, self.rng.choice(LIST_SIZES) - 1)
        if self.ask(vm, manner, others) not in ("ok", "invalid"):
            time.sleep(0.5)

    def ask(self, vm, manner="whole", others=()):
        """With other clients' references, it sends a list of its own prompt and theirs."""
        tag, epoch = f"{self.name}-{len(self.requests)}", self.site.epoch
        request = Request(tag, vm, manner, [self.own, *others], epoch)
        self.requests.append(request)
        try:
            request.outcome = self.exchange(request)
        except Refusal as refusal:
            status, error = refusal.args[0], refusal.args[1]["error"]
            assert error["message"], error
            # A key is blamed if a VM is killed under its grammar, and only flaws have one.
            is_blamed = error["code"] == "grammar_failed"
            is_invalid = manner == "malformed" and (status == 400 or is_blamed)
            assert is_invalid or error["code"] in TROUBLES, (request, status, error)
            request.outcome = "invalid" if is_invalid else error["code"]
        except httpx.TimeoutException:
            assert manner == "impatient", f"{request} hangs"
            request.outcome = "cancelled"
        except httpx.TransportError:
            assert epoch % 2 or epoch != self.site.epoch, f"{request} was cut off"
            request.outcome = "no gateway"
        return request.outcome

    def body(self, request):
        prompts = [it.prompt for it in request.references]
        body = {"model": request.vm, "prompt": prompts if prompts[1:] else prompts[0]}
        body |= {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        if request.manner in STREAMED:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.manner != "malformed":
            return json.dumps(body)
        flaw = self.rng.choice(FLAWS)
        return json.dumps(body | flaw) if flaw else json.dumps(body)[:-9]

    def exchange(self, request):
        url, body = f"http://{self.site.address}/v1/completions", self.body(request)
        headers = {"X-Nearmetal-Tag": request.tag, "Content-Type": "application/json"}
        timeout = 0.3 if request.manner == "impatient" else HANG_S
        deadline, enough = time.time() + HANG_S, self.rng.randint(1, request.asked()[1] // 2)
        with self.http.stream("POST", url, content=body, headers=headers, timeout=timeout) as reply:
            if reply.status_code != 200:
                raise Refusal(reply.status_code, json.loads(reply.read()))
            assert request.manner != "malformed", f"{body} was accepted"
            if request.manner not in STREAMED:
                request.take(json.loads(reply.read()))
                return request.verify()
            for line in reply.iter_lines():
                assert time.time() < deadline, f"{request} hangs"
                if line == "data: [DONE]":
                    return request.verify()
                if line.startswith("data: "):
                    event = json.loads(line.removeprefix("data: "))
                    assert isinstance(event, dict), f"{request} has the event {line}"
                    if "error" in event:
                        raise Refusal(200, event)
                    request.take(event)
                    if request.manner == "cancel" and request.pieces >= enough:
                        return "cancelled"
        raise AssertionError(f"{request} ended with neither its end nor an error")


class Crew:
    """Has each worker take steps on a thread of its own, while this is entered."""

    def __init__(self, workers):
        self.workers, self.done = workers, threading.Event()
        self.pool = ThreadPoolExecutor(len(workers))

    def work(self, worker):
        while not self.done.is_set():
            worker.step()

    def __enter__(self):
        self.running = [self.pool.submit(self.work, worker) for worker in self.workers]

    def __exit__(self, *_):
        self.done.set()
        self.pool.shutdown()
        for future in self.running:
            future.result()
