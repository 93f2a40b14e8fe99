import pathlib
import shutil

import pytest

from drllm_jax.errors import InputError
from drllm_jax.export import manifest
from drllm_jax.storage import Folder

V1 = pathlib.Path(__file__).parents[1] / "formats/v1/run/export"
USERS = {".git/HEAD": "ref", "model.gguf": "quantised", "tokenizer_notes.txt": "mine", "LICENSE": "mine"}
OLD = {"config.json": "old", "model-00001-of-00002.safetensors": "old", "modeling_drllm.py": "old"}
NEW = {"config.json": "new", "model.safetensors": "new"}


def files(texts):
    return {name: text.encode for name, text in texts.items()}


def add(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text)


def content(folder):
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in found.items() if name != manifest.NAME}


@pytest.fixture(params=["plain", "link", "version 1", "damaged manifest"])
def folder(request, tmp_path):
    """An earlier export, among a user's files."""
    folder = tmp_path / "export [1]"
    if request.param == "link":
        (tmp_path / "elsewhere").mkdir()
        folder.symlink_to(tmp_path / "elsewhere")
    if request.param == "version 1":
        shutil.copytree(V1, folder, ignore=shutil.ignore_patterns("__pycache__"))
        (folder / "model.safetensors").write_text("old")
    else:
        manifest.replace(Folder(folder), files(OLD), {})
    if request.param == "damaged manifest":
        (folder / manifest.NAME).write_text("{")
    add(folder, USERS)
    return folder


def test_only_our_files_are_replaced_and_removed(folder):
    was_link = folder.is_symlink()
    manifest.replace(Folder(folder), files(NEW), {})
    assert content(folder) == USERS | NEW
    manifest.remove(Folder(folder), ())
    assert content(folder) == USERS and not (folder / manifest.NAME).exists() and folder.is_symlink() == was_link


def test_a_failure_leaves_the_old_export_whole(folder):
    def full_disk():
        raise OSError("No space left on device")

    before = content(folder)
    with pytest.raises(OSError, match="No space"):
        manifest.replace(Folder(folder), files(NEW) | {"tokenizer.json": full_disk}, {})
    assert content(folder) == before


@pytest.mark.parametrize("moved", range(3))
def test_an_interrupted_swap_does_not_load_and_is_cured_by_the_next(moved, folder, monkeypatch):
    move, budget = Folder.move, iter(range(moved))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Folder, "move", lambda *arguments: (next(budget), move(*arguments)))
        manifest.replace(Folder(folder), files(NEW), {})
    assert "config.json" not in content(folder)
    manifest.replace(Folder(folder), files(NEW), {})
    assert content(folder) == USERS | NEW


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors", "chat_template.jinja", "LICENSE"])
def test_a_users_file_in_the_way_is_refused_and_kept(name, tmp_path):
    add(tmp_path, {name: "mine"})
    with pytest.raises(InputError, match=f"{name} is no file of an export"):
        manifest.replace(Folder(tmp_path), files(NEW), {}, ["LICENSE"])
    manifest.remove(Folder(tmp_path), ["LICENSE"])
    assert content(tmp_path) == {name: "mine"}


def test_an_object_store(tmp_path):
    folder = Folder(f"memory://{tmp_path}/export")
    for texts in (OLD, NEW):
        manifest.replace(folder, files(texts), {})
    assert folder.names() == {*NEW, manifest.NAME} and folder.read("config.json") == b"new"
