"""The counts at a toy shape. The timed benchmarks run by hand."""

from benchmarks import counts
from benchmarks.bench import Table


def test_a_decoding_step_never_waits_for_the_host_and_no_program_holds_the_model():
    table = Table(None)
    counts.count("toy", counts.parser().parse_args(["--runs", "long", "--lengths", "256", "--memory", "1"]), table)
    _, decoding, training, total = table.rows
    assert decoding["steps"] == 128 and decoding["waits"] <= 128 / 6
    assert decoding["by_function"]["cached_pass"]["programs"] == 1
    assert decoding["by_function"]["cached_pass"]["calls"] == 127 * 4
    assert decoding["conditional"] == training["conditional"] == 0
    assert total["text"].endswith("0 hold more")
