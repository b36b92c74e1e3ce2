"""The cluster's clients. They keep their connections open, never retry, and log every request."""

import argparse
import http.client
import itertools
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def read(response, entry):
    """Adds the answer to `entry`, and raises if that is not whole."""
    if response.status != 200:
        raise ValueError(response.read().decode())
    if not response.getheader("Content-Type").startswith("text/event-stream"):
        answer = json.load(response)
        entry["logprobs"] = answer["choices"][0]["logprobs"]
        entry["usage"] = answer["usage"]
        return
    *_, last, done = (line[6:].strip() for line in response if line.startswith(b"data: "))
    if done != b"[DONE]":
        raise ValueError(f"the stream ended with {done}")
    entry["usage"] = json.loads(last)["usage"]


def ask(connection, body):
    entry = {"id": uuid.uuid4().hex, "client": args.client, "status": None}
    key = Path(f"/mnt/cluster/secrets/{args.client}").read_text()
    headers = {"Authorization": f"Bearer {key}", "X-Request-Id": entry["id"], "Host": args.host}
    try:
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        response = connection.getresponse()
        entry["status"] = response.status
        read(response, entry)
    except (OSError, ValueError, http.client.HTTPException) as error:
        entry["error"] = repr(error)
        connection.close()
    line = json.dumps(entry) + "\n"
    for log in ("/var/log/clients.jsonl", args.log):
        with open(log, "a") as file:
            file.write(line)


def run(client):
    """Sends the bodies in turn, starting with one of its own."""
    source = (f"192.0.2.{args.source + client}", 0)
    connection = http.client.HTTPConnection(args.address, 8080, 600, source)
    bodies = itertools.islice(itertools.cycle(args.bodies), client, None)
    for number, body in enumerate(bodies):
        if args.until.exists() if args.until else number == args.requests:
            return
        ask(connection, body)
        if args.reconnect:
            connection.close()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address")
parser.add_argument("bodies", type=json.loads)
parser.add_argument("--host", required=True, help="the Host header")
parser.add_argument("--client", required=True, help="the key's name")
parser.add_argument("--clients", type=int, default=1)
parser.add_argument("--source", type=int, default=2, help="the end of the first client's address")
parser.add_argument("--requests", type=int, default=1, help="of each client")
parser.add_argument("--until", type=Path, help="go on until this file exists")
parser.add_argument("--reconnect", action="store_true")
parser.add_argument("--log", default="/dev/stdout")
args = parser.parse_args()
with ThreadPoolExecutor(args.clients) as pool:
    list(pool.map(run, range(args.clients)))
