import functools

from drllm_jax.evaluate import speed


def test_jobs_are_timed_warm_and_in_turns(monkeypatch):
    clock, calls = [0.0], []

    def job(name, seconds):
        clock[0] += seconds if name in calls else 100  # the first call compiles
        calls.append(name)

    monkeypatch.setattr(speed.time, "perf_counter", lambda: clock[0])
    found = speed.alternate({"a": functools.partial(job, "a", 0.5), "b": functools.partial(job, "b", 0.25)})
    assert found == {"a": 0.5, "b": 0.25} and "".join(calls) == "ab" + "abbaab"
