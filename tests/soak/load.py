"""The clients. Each has a prompt of its own, and knows what a lone server answers to it."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from .site import STORED, VMS

TOKENS = 6
WORDS = "Paris Water Dogs Music Iron Bread Mars Snow Gold Chess Trees Bees Rome Fire Salt Ships"
HANG_S = 240


def references(site, count):
    prompts = [f"{word} 1 {word} 2 {word} 3 {word} 4 {word} 5" for word in WORDS.split()[:count]]
    with site.home.serve(STORED, "--driver", "process", "--ctx", "512") as alone:
        known = [(it, alone.greedy(it, TOKENS)) for it in prompts]
    texts = [text for _, text in known]
    assert len(set(texts)) == len(texts), f"two clients have the same answer: {known}"
    return known


class Refusal(Exception):
    pass


class Client:
    def __init__(self, site, number, reference, seed):
        self.site, self.number, (self.prompt, self.answer) = site, number, reference
        self.rng = random.Random(f"{seed} {number}")
        # A connection for each request, so that an idle gateway has none.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(timeout=HANG_S, limits=limits, trust_env=False)
        self.outcomes = {}

    def step(self):
        manner = self.rng.choice(["whole", "whole", "stream", "stream", "cancel", "impatient"])
        if self.ask(self.rng.choice(list(VMS)), manner) != "ok":
            time.sleep(0.5)

    def ask(self, vm, manner="whole"):
        tag, epoch = f"{self.number}-{len(self.outcomes)}", self.site.epoch
        try:
            outcome = self.exchange(vm, manner, tag)
        except Refusal as refusal:
            error = refusal.args[0]["error"]
            assert error["message"], error
            outcome = error["code"]
            assert outcome in ("vm_failed", "starting", "queue_full", "out_of_memory"), error
        except httpx.TimeoutException:
            assert manner == "impatient", f"request {tag} to {vm} hangs"
            outcome = "cancelled"
        except httpx.TransportError:
            assert epoch % 2 or epoch != self.site.epoch, f"request {tag} was cut off"
            outcome = "no gateway"
        self.outcomes[tag] = outcome
        return outcome

    def exchange(self, vm, manner, tag):
        body = {"model": vm, "prompt": self.prompt, "max_tokens": TOKENS, "temperature": 0}
        body |= {"ignore_eos": True, "stream": manner in ("stream", "cancel")}
        url, text, deadline = f"http://{self.site.address}/v1/completions", "", time.time() + HANG_S
        timeout = 0.3 if manner == "impatient" else HANG_S
        headers = {"X-Nearmetal-Tag": tag}
        with self.http.stream("POST", url, json=body, headers=headers, timeout=timeout) as response:
            if response.status_code != 200:
                raise Refusal(json.loads(response.read()))
            if not body["stream"]:
                return self.verify(json.loads(response.read())["choices"][0]["text"])
            for line in response.iter_lines():
                assert time.time() < deadline, f"stream {tag} hangs"
                if line == "data: [DONE]":
                    return self.verify(text)
                if line.startswith("data: "):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise Refusal(event)
                    text += "".join(choice["text"] for choice in event["choices"])
                    assert self.answer.startswith(text), text
                    if manner == "cancel":
                        return "cancelled"
        raise AssertionError(f"stream {tag} ended with neither its end nor an error")

    def verify(self, text):
        assert text == self.answer, f"{self.prompt!r} got {text!r}, not {self.answer!r}"
        return "ok"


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
