"""Debian's docker-registry on loopback, a token server for it, and a proxy that injects faults."""

import base64
import contextlib
import http.client
import json
import re
import socket
import ssl
import subprocess
import time
import urllib.parse

from harness import wait_until
from mock_hub import Handler, serving

USER, PASSWORD, REFRESH_TOKEN = "ada", "pässword: 1", "a refresh token"
# bcrypt, of that password.
HTPASSWD = f"{USER}:$2b$04$k3i/Y5Pqroug0wmD4pA9aeyrLBpMNVud8itmnp67TkkRfujuxt1s2"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
TLS_HANDSHAKE = b"\x16"


class Registry:
    def __init__(self, folder, host):
        self.folder, self.host = folder, host

    def blob(self, digest):
        """The file that the registry serves for a digest."""
        name = digest.removeprefix("sha256:")
        return self.folder / f"docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"


@contextlib.contextmanager
def registry(folder, auth=None, tls=None):
    folder.mkdir(exist_ok=True)
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        # Relative, so that uploads go on through a proxy.
        "http": {"addr": "127.0.0.1:0", "relativeurls": True} | ({"tls": tls} if tls else {}),
    } | ({"auth": auth} if auth else {})
    (folder / "config.yml").write_text(json.dumps(config))
    with (folder / "log").open("w") as log:
        command = ["docker-registry", "serve", folder / "config.yml"]
        process = subprocess.Popen(command, stdout=log, stderr=log)

    def address():
        text = (folder / "log").read_text()
        assert process.poll() is None, text
        return re.search(r"listening on (127\.0\.0\.1:\d+)", text)

    try:
        yield Registry(folder, wait_until(address, "the registry")[1])
    finally:
        process.terminate()
        process.wait()


def certificate(folder, address="127.0.0.1"):
    """A self-signed certificate for that address, and its key."""
    key, public = str(folder / "key.pem"), str(folder / "certificate.pem")
    make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=registry"
    make += f" -addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE"
    command = ["openssl", *make.split(), "-keyout", key, "-out", public]
    subprocess.run(command, check=True, capture_output=True)
    return {"certificate": public, "key": key}


def docker_config(folder, **config):
    """The environment in which Docker's config file has these keys."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return {"DOCKER_CONFIG": str(folder)}


class TokenHandler(Handler):
    """Grants all to USER, and lets anyone pull what is under public/."""

    def do_GET(self):
        query = urllib.parse.parse_qs(urllib.parse.urlsplit(self.path).query)
        given = self.headers["Authorization"]
        if given not in (None, f"Basic {BASIC}"):
            return self.begin(401)
        return self.grant(query["scope"], given is not None, "token")

    def do_POST(self):
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.grant(
            form["scope"][0].split(), form["refresh_token"] == [REFRESH_TOKEN], "access_token"
        )

    def grant(self, scopes, is_user, field):
        def encode(part):
            data = part if isinstance(part, bytes) else json.dumps(part).encode()
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        access = [
            {"type": kind, "name": name, "actions": actions.split(",") if is_user else ["pull"]}
            for kind, name, actions in (scope.split(":") for scope in scopes)
            if is_user or name.startswith("public/")
        ]
        with open(self.server.signer["certificate"]) as file:
            chain = ["".join(file.read().splitlines()[1:-1])]
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 600, "access": access}
        signed = encode({"alg": "RS256", "typ": "JWT", "x5c": chain}) + b"." + encode(claims)
        sign = ["openssl", "dgst", "-sha256", "-sign", self.server.signer["key"]]
        token = signed + b"." + encode(subprocess.check_output(sign, input=signed))
        body = json.dumps({field: token.decode()}).encode()
        self.begin(200, len(body))
        self.wfile.write(body)


@contextlib.contextmanager
def registry_with_tokens(folder):
    folder.mkdir()
    signer = certificate(folder)
    with serving(TokenHandler, signer=signer) as tokens:
        auth = {"realm": tokens.url, "service": "test", "issuer": "test"}
        with registry(folder, {"token": auth | {"rootcertbundle": signer["certificate"]}}) as it:
            yield it


class ProxyHandler(Handler):
    """Passes requests on, unless the server's `fault` has answered one itself and returned True."""

    def setup(self):
        tls = self.server.tls
        if tls and self.request.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls["certificate"], tls["key"])
            self.request = context.wrap_socket(self.request, server_side=True)
        super().setup()

    def handle_request(self):
        if self.server.tls and not isinstance(self.request, ssl.SSLSocket):
            self.answer(400)
            return
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self)
        self.sent = 0
        with contextlib.suppress(ConnectionError):
            if not self.server.fault(self):
                self.forward()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = handle_request

    def forward(self, limit=None):
        """It hangs up after `limit` bytes of the answer's body, or at 0 before its head."""
        with contextlib.closing(http.client.HTTPConnection(self.server.registry.host)) as far:
            far.request(self.command, self.path, self.body, dict(self.headers))
            answer = far.getresponse()
            body = answer.read(limit)
        if limit != 0:
            self.sent = len(body)
            self.answer(answer.status, dict(answer.getheaders()), body)
        self.connection.shutdown(socket.SHUT_RDWR)
        return True

    def answer(self, status, headers=None, body=b""):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        return True


@contextlib.contextmanager
def proxy(to, fault=lambda _: False, tls=None):
    """It has `seen` each request, with its `body` and the bytes that were `sent` in answer."""
    with serving(ProxyHandler, registry=to, fault=fault, seen=[], tls=tls) as server:
        server.host = server.url.removeprefix("http://")
        yield server
