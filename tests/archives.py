"""Reads OCI archives, and writes altered and foreign ones, with none of nearmetal's code."""

import hashlib
import io
import json
import tarfile

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
ROLE = "nearmetal.role"


def member(digest):
    return "blobs/" + digest.replace(":", "/")


class Archive:
    def __init__(self, path=None):
        self.members = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}
        self.manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "layers": []}
        if path:
            with tarfile.open(path) as tar:
                self.members = {it.name: tar.extractfile(it).read() for it in tar if it.isfile()}
            (listed,) = json.loads(self.members.pop("index.json"))["manifests"]
            self.manifest = json.loads(self.members.pop(member(listed["digest"])))

    def add(self, media_type, data):
        """Adds a blob, and returns its descriptor."""
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        self.members[member(digest)] = data
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    def layer(self, role):
        return next(it for it in self.manifest["layers"] if it["annotations"][ROLE] == role)

    def read(self, role):
        return self.members[member(self.layer(role)["digest"])]

    def replace(self, role, data):
        """Gives a layer other contents, and the digest of those."""
        layer = self.layer(role)
        layer.update(self.add(layer["mediaType"], data))

    def describe(self, **fields):
        self.replace(
            "description", json.dumps(json.loads(self.read("description")) | fields).encode()
        )

    def set(self, **settings):
        self.describe(settings=json.loads(self.read("description"))["settings"] | settings)

    def write(self, path, more=(), prefix=""):
        """`more` are further members: pairs of a TarInfo and its bytes."""
        listed = self.add(MANIFEST, json.dumps(self.manifest).encode())
        index = json.dumps({"schemaVersion": 2, "manifests": [listed]}).encode()
        members = ({"index.json": index} | self.members).items()
        with tarfile.open(path, "w") as tar:
            for info, data in [
                *((tarfile.TarInfo(prefix + name), it) for name, it in members),
                *more,
            ]:
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
        return path
