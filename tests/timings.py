"""Made-up results of `bench`, with the kinds of noise that real ones have."""

import math


def rounds(chance, ms, machine, drift, noise):
    """`machine` is the machine's speed in each round, which all contenders share."""
    process = chance.gauss(0, drift)
    bursts = [chance.uniform(0.1, 0.5) * (chance.random() < 0.05) for _ in machine]
    return [
        ms * math.exp(speed + process + burst + chance.gauss(0, noise))
        for speed, burst in zip(machine, bursts, strict=True)
    ]


def case(chance, ours=1.0, eager=1.0, *, drift=0.01, noise=0.01, wander=0.02, batch=64):
    level = chance.gauss(0, wander)
    machine = [level + chance.gauss(0, wander / 2) for _ in range(7)]
    times = {"rowforge": 2.0 * ours} | ({"eager": 5.0 * eager} if eager else {})
    contenders = [
        {"name": name, "threads": 1, "status": "ok", "timing": {"rounds_ms": rounds(chance, ms, machine, drift, noise)}}
        for name, ms in times.items()
    ]
    return {"source": "dlrm", "preset": None, "batch": batch, "threads": 1, "callers": 1, "contenders": contenders}


def results(*cases, torch="2.13.0"):
    return {"hardware": {"cpu": "Zen 3"}, "versions": {"torch": torch}, "method": {"rounds": 7}, "cases": list(cases)}
