"""Writes an image and crates for a static server, and a project that needs the crates.

The arguments are the image's size and the crates' names.
"""

import gzip
import hashlib
import io
import json
import os
import pathlib
import sys
import tarfile

LAYERS = 5
DOCKER = "application/vnd.docker"


def write(path: str, contents: bytes | str) -> None:
    file = pathlib.Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def archive(files: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(contents)
            tar.addfile(entry, io.BytesIO(contents))
    return packed.getvalue()


def digest(contents: bytes) -> str:
    return "sha256:" + hashlib.sha256(contents).hexdigest()


def blob(kind: str, contents: bytes) -> dict[str, object]:
    write(f"v2/app/blobs/{digest(contents)}", contents)
    return {"mediaType": f"{DOCKER}.{kind}", "size": len(contents), "digest": digest(contents)}


def write_image(size: int) -> None:
    layers = [archive({f"layer{n}": os.urandom(size // LAYERS)}) for n in range(LAYERS)]
    config = {"os": "linux", "rootfs": {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}}
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{DOCKER}.distribution.manifest.v2+json",
        "config": blob("container.image.v1+json", json.dumps(config).encode()),
        "layers": [blob("image.rootfs.diff.tar.gzip", gzip.compress(layer, 1)) for layer in layers],
    }
    text = json.dumps(manifest).encode()
    for name in "latest", digest(text):
        write(f"v2/app/manifests/{name}", text)


def write_crates(names: list[str]) -> None:
    write("index/config.json", json.dumps({"dl": "https://registry.test/crates/{crate}"}))
    for n, name in enumerate(names):
        files = {
            "Cargo.toml": f'[package]\nname = "{name}"\nversion = "1.0.0"\n'.encode(),
            "src/lib.rs": b"",
            "noise": os.urandom(5_000_000 if n % 10 == 0 else 50_000),
        }
        crate = gzip.compress(archive({f"{name}-1.0.0/{path}": text for path, text in files.items()}), 1)
        write(f"crates/{name}", crate)
        entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
        write(f"index/{name[:2]}/{name[2:4]}/{name}", json.dumps(entry))
    needs = "".join(f'{name} = {{ version = "1", registry = "lab" }}\n' for name in names)
    write("/srv/project/Cargo.toml", f'[package]\nname = "app"\n[dependencies]\n{needs}')
    write("/srv/project/src/lib.rs", "")
    write("/srv/project/.cargo/config.toml", 'registries.lab.index = "sparse+https://registry.test/index/"')


write_image(int(sys.argv[1]))
write_crates(sys.argv[2:])
