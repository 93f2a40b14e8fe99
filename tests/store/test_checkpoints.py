import numpy as np
import pytest

from drllm_jax.storage import DamagedError, Folder
from drllm_jax.store import checkpoints
from drllm_jax.store.checkpoints import Fitted, Progress
from tests import tiny


def test_damage_to_any_file_of_a_checkpoint_is_noticed(tmp_path):
    folder, policy = Folder(tmp_path), tiny.random_gates()
    Fitted(policy, {"seconds": 2}).save(folder, "gates")
    loaded = Fitted.load(folder, "gates")
    assert (loaded.policy.identity, loaded.notes) == (policy.identity, {"seconds": 2})
    for file in filter(lambda path: path.is_file() and path.stat().st_size, tmp_path.rglob("*")):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        assert not checkpoints.is_whole(folder, "gates")
        with pytest.raises(DamagedError, match="gates"):
            Fitted.load(folder, "gates")
        file.write_bytes(content)
    assert checkpoints.is_whole(folder, "gates")


def test_progress_is_the_latest_whole_state_or_none(tmp_path, capsys):
    progress = Progress(Folder(tmp_path), "gates")
    assert progress.load() is None
    for step in (1, 2):
        progress.save({"scales": np.full((2, 3), step, np.float32).T, "count": np.int32(step)}, {"step": step})
    np.testing.assert_equal(progress.load(), ({"scales": np.full((3, 2), 2), "count": 2}, {"step": 2}))
    (file,) = tmp_path.iterdir()
    content = file.read_bytes()
    for damaged in (b"", content[:-40], content.replace(b'"step": 2', b'"step": 3')):
        file.write_bytes(damaged)
        assert progress.load() is None and f"{file} is damaged" in capsys.readouterr().err
