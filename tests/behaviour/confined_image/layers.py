"""Usage: layers.py BUSYBOX OUTSIDE. Writes images of BusyBox and two more layers: `good.tar` as
`docker save` would, `layout` as an OCI directory, and some that are hostile or damaged."""

import gzip
import hashlib
import io
import json
import sys
import tarfile
from pathlib import Path

base, outside = Path(sys.argv[1]).read_bytes(), sys.argv[2]


def layer(*entries):
    """An entry is a name and a file's content, None for a directory, or a link's type and text."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for name, what in entries:
            info, data = tarfile.TarInfo(name), what if isinstance(what, bytes) else b""
            info.size, info.mtime, info.mode = len(data), 1_000_000_000, 0o755
            if what is None:
                info.type = tarfile.DIRTYPE
            elif isinstance(what, tuple):
                info.type, info.linkname = what
            archive.addfile(info, io.BytesIO(data))
    return output.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def config(layers, **more):
    run = {"Env": ["PATH=/bin", "COLOUR=red"], "WorkingDir": "/app"}
    rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
    return json.dumps({"config": run, "rootfs": rootfs, **more}).encode()


def save(name, layers, described):
    names = [f"{number}/layer.tar" for number in range(len(layers))]
    manifest = json.dumps([{"Config": "config.json", "Layers": names}]).encode()
    members = [("manifest.json", manifest), ("config.json", described)]
    Path(name).write_bytes(layer(*members, *zip(names, layers, strict=True)))


def blob(data):
    file = Path("layout/blobs", digest(data).replace(":", "/"))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    return {"digest": digest(data)}


first = layer(("app/gone", b""), ("app/kept", b"1"), ("app/old/a", b""), ("app/turned/a", b""))
second = layer(
    ("app/.wh.gone", b""),
    ("app/old", None),
    ("app/old/.wh..wh..opq", b""),
    ("app/old/b", b""),
    ("app/turned", b"2"),
    ("app/twin", (tarfile.LNKTYPE, "app/turned")),
)
good = [base, layer(), first, layer(), second]
save("good.tar", good, config(good))
manifest = {"config": blob(config(good)), "layers": [blob(gzip.compress(it, 1)) for it in good]}
Path("layout/index.json").write_text(
    json.dumps({"manifests": [blob(json.dumps(manifest).encode())]})
)
Path("layout/oci-layout").write_text("{}")

hostile = layer(
    (f"../../../../../../../../..{outside}/dots", b"x"),
    (f"{outside}/absolute", b"x"),
    ("way", (tarfile.SYMTYPE, outside)),
    ("way/through", b"x"),
    ("way/.wh.victim", b""),
    ("dev", (tarfile.SYMTYPE, outside)),
    ("proc", (tarfile.SYMTYPE, outside)),
    ("etc/hosts", (tarfile.SYMTYPE, f"{outside}/victim")),
)
save("hostile.tar", [base, hostile], config([base, hostile]))
linking = layer(("stolen", (tarfile.LNKTYPE, f"{outside}/victim")))
save("linking.tar", [base, linking], config([base, linking]))
save("damaged.tar", [base, layer(("new", b"b"))], config([base, layer(("new", b"a"))]))
save("foreign.tar", [base], config([base], architecture="s390x"))
Path("text.tar").write_text("no archive " * 100)
