"""Sharding on eight virtual devices, and lowering for accelerators at real shapes."""

import json

from tests import tiny


def test_meshes_agree_with_one_device(folders):
    found = json.loads(tiny.succeed("-m", "tests.model.on_meshes", folders("qwen3"), devices=8))
    one = found.pop("1x1")
    assert len({tuple(route) for route in one["routes"]}) > 1
    assert True in one["verdicts"] and False in one["verdicts"]
    for mesh, result in found.items():
        for key in ("tokens", "routes", "verdicts"):
            assert result[key] == one[key], mesh
        assert len(result["bytes"]) == 8
        assert set(result["bytes"]) == {result["planned"]}
        # Only the norms are replicated.
        assert result["planned"] < 1.05 * one["planned"] / int(mesh[-1])


def test_every_program_lowers_for_tpu_and_cuda():
    sizes = json.loads(tiny.succeed("-m", "tests.model.lowering", devices=8))
    assert len(sizes) == 8 * 5
    # The smallest weight matrix of these models has 200 kB.
    assert max(sizes.values()) < 200_000
