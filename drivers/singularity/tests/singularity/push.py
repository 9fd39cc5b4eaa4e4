"""Pushes a root filesystem to a registry as test/box:1. Usage: push.py HOST:PORT TAR"""

import gzip
import hashlib
import json
import platform
import sys
import urllib.request

OCI = "application/vnd.oci.image."
base = f"http://{sys.argv[1]}/v2/test/box"
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def send(method, url, body, kind="application/octet-stream"):
    return opener.open(urllib.request.Request(url, body, {"Content-Type": kind}, method=method))


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def blob(data, kind):
    place = send("POST", base + "/blobs/uploads/", b"").headers["Location"]
    send("PUT", f"{place}&digest={digest(data)}", data)
    return {"mediaType": OCI + kind, "size": len(data), "digest": digest(data)}


with open(sys.argv[2], "rb") as file:
    layer = file.read()
config = {
    "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
    "os": "linux",
    "config": {"Env": ["PATH=/bin", "FROM_IMAGE=yes"], "Entrypoint": ["/bin/false"]},
    "rootfs": {"type": "layers", "diff_ids": [digest(layer)]},
}
manifest = {
    "schemaVersion": 2,
    "mediaType": OCI + "manifest.v1+json",
    "config": blob(json.dumps(config).encode(), "config.v1+json"),
    "layers": [blob(gzip.compress(layer, 1), "layer.v1.tar+gzip")],
}
send("PUT", base + "/manifests/1", json.dumps(manifest).encode(), manifest["mediaType"])
