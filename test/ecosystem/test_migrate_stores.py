"""`migrate` leaves the stores of DVC and huggingface_hub as they are."""

import hashlib
import os
import shutil
import subprocess

import huggingface_hub
import pytest
from huggingface_hub.file_download import _create_symlink
from huggingface_hub.utils import _shared_blobs

import torch
from torch_passthrough.cli import main


OLD = {"_orig_mod.weight": torch.ones(1)}
COMMIT = "c" * 40


def keys(path):
    return list(torch.load(path))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("dvc"), reason="needs DVC")
@pytest.mark.parametrize("kind", ["symlink", "hardlink"])
@pytest.mark.parametrize("named", ["project/model.pt", "."])
def test_dvc(tmp_path, kind, named):
    def dvc(*words):
        env = {"DVC_NO_ANALYTICS": "1", "DVC_SITE_CACHE_DIR": str(tmp_path / "site")}
        subprocess.run(["dvc", *words], cwd=project, env=os.environ | env, check=True)

    (project := tmp_path / "shared/project").mkdir(parents=True)
    dvc("init", "--no-scm")
    dvc("config", "core.check_update", "false")
    dvc("cache", "dir", str(project.with_name("cache")))
    dvc("config", "cache.type", kind)
    torch.save(OLD, path := project / "model.pt")
    dvc("add", path.name)
    # A folder with the cache in it keeps old keys.
    assert main(["migrate", "--in-place", str(project.parent / named)]) == (
        named == "."
    )
    assert keys(path) == ["weight"]
    dvc("checkout", "--force")
    assert keys(path) == list(OLD)


def add_to_hub_cache(cache, folder):
    """Take the steps that end a download, with the library's own functions."""
    (repo := cache / folder / "blobs").mkdir(parents=True)
    with open(repo / "download", "wb") as file:
        torch.save(OLD, file)
    content = (repo / "download").read_bytes()
    blob = (repo / "download").rename(repo / hashlib.sha256(content).hexdigest())
    shared = {"blob_path": str(blob), "xet_hash": "ab" * 32, "cache_dir": cache}
    assert _shared_blobs.publish_blob_to_shared_store(
        **shared, expected_size=len(content), replace_existing=True
    )
    (snapshot := cache / folder / "snapshots" / COMMIT).mkdir(parents=True)
    _create_symlink(str(blob), str(snapshot / "model.pt"), new_blob=False)
    return snapshot / "model.pt"


@pytest.mark.parametrize("kind", ["model", "dataset"])
@pytest.mark.parametrize(("levels_up", "status"), [(0, 0), (1, 0), (3, 1), (4, 1)])
def test_hub(tmp_path, kind, levels_up, status):
    path, other = (add_to_hub_cache(tmp_path, f"{kind}s--org--{n}") for n in "ab")
    shared, named = path.resolve(), [path, *path.parents][levels_up]
    assert other.resolve() == shared and shared.parents[1] == tmp_path / "blobs"
    before = shared.read_bytes()
    assert main(["migrate", "--in-place", str(named)]) == status
    options = {"repo_type": kind, "revision": COMMIT, "cache_dir": tmp_path}
    found = huggingface_hub.try_to_load_from_cache("org/a", "model.pt", **options)
    assert keys(found) == ["weight"] and shared.read_bytes() == before
    assert all(blob.is_symlink() for blob in tmp_path.glob("*--*/blobs/*"))
    assert keys(other) == (["weight"] if named == tmp_path else list(OLD))
