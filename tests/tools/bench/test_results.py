from rowforge.tools.bench.results import Entry, compare
from rowforge.tools.timing import Timing


def entry(name, ms, p99=None, per_s=1.0, **fields):
    return Entry(name, 2, timing=Timing(ms, [ms, ms], 0, p99, 100, per_s, 2), **fields)


def ratios(*entries):
    return {(comparison.ours, comparison.against): comparison for comparison in compare(entries)}


def test_a_wrong_peer_is_not_the_fastest():
    found = ratios(entry("rowforge", 2), entry("inductor", 8), entry("eager", 6), entry("openvino", 1, status="wrong"))
    assert {against: (c.peer, c.speedup) for (_, against), c in found.items()} == {
        "inductor": ("inductor", 4),
        "fastest peer": ("eager", 3),
    }


def test_throughput_and_tail_are_each_against_the_best_peer_at_it():
    peers = entry("eager", 4, p99=40, per_s=10), entry("openvino", 5, p99=20, per_s=20), entry("zentorch", 6, 30, 50)
    comparison = ratios(entry("rowforge", 2, p99=10, per_s=150), *peers)["rowforge", "fastest peer"]
    assert (comparison.speedup, comparison.p99, comparison.throughput) == (2, 2, 3)


def test_compile_times_are_compared_only_when_both_were_cold():
    for cold, expected in ((True, 10), (False, None)):
        found = ratios(entry("rowforge", 1, compile_s=2, cold=cold), entry("inductor", 1, compile_s=20, cold=True))
        assert found["rowforge", "inductor"].cold_compile == expected


def test_live_weights_are_measured_against_plain_torch_compile():
    found = ratios(entry("backend-live", 2), entry("inductor", 1), entry("torch.compile", 3))
    assert found["backend-live", "torch.compile"].speedup == 1.5 and ("backend-live", "inductor") not in found
