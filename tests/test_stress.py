"""Servers' hazards, each in a process of its own. ROWFORGE_TEST_CALLS=1000000 makes the first a long run."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

SETUP = """
import os, signal, threading, time, torch, rowforge
from rowforge.models import dlrm
config = dlrm.PRESETS["small"]
batches = [dlrm.example_inputs(config, rows, rows) for rows in (1, 2, 9, 40)]
fast = rowforge.compile(dlrm.build(config), batches[-1], threads=2)
expected = [fast(*batch).numpy() for batch in batches]

def is_right(at):
    return abs(fast(*batches[at % 4]).numpy() - expected[at % 4]).max() < 1e-5
"""


def passes(script, **environment):
    command = sys.executable, "-c", SETUP + script
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=600)
    assert run.returncode == 0, run.stderr
    return True


def test_memory_is_steady_under_calls_from_eight_threads():
    assert passes("""
from concurrent.futures import ThreadPoolExecutor
from rowforge.tools.footprint import resident_bytes

def after(calls):
    assert all(pool.map(lambda _: all(map(is_right, range(calls // 8))), range(8)))
    return resident_bytes()

with ThreadPoolExecutor(8) as pool:
    before = after(4000)
    assert (growth := after(int(os.environ.get("ROWFORGE_TEST_CALLS", 20_000))) - before) < 2**22, growth
""")


def test_a_call_works_after_ctrl_c_in_another_and_in_a_fork_made_during_calls():
    assert passes("""
from rowforge.cpu.threads import cores
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
long = dlrm.example_inputs(config, 50_000)
for delay in (0.002, 0.01, 0.03):
    try:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            fast(*long)
    except KeyboardInterrupt:
        assert is_right(3) and cores.busy == 0

def call_until(stop):
    while not stop.is_set():
        fast(*long)

caller = threading.Thread(target=call_until, args=(stop := threading.Event(),))
caller.start()
statuses = []
for _ in range(5):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(not is_right(3))
    statuses.append(os.waitpid(child, 0)[1])
stop.set()
caller.join()
assert statuses == [0] * 5
""")


def test_two_processes_fill_one_cache(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: passes("", ROWFORGE_CACHE_DIR=str(tmp_path)), range(2)))
    assert (entries := list(tmp_path.iterdir())) and all(entry.is_file() for entry in entries)
