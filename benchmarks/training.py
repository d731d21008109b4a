"""Times a training step through the backend beside its peers, with gradients checked, peak memory, and a profile.

    python benchmarks/training.py --device cuda --profile
    python benchmarks/training.py dlrm dcn --device cpu

Each contender of each case has a process of its own. They compile together, and then take turns.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from gradients import GradientReference, differentiate, widened

from rowforge.models import dcn, dlrm, shape_tokenizer, wukong
from rowforge.tools.footprint import keep_freed_memory
from rowforge.tools.process import Failed, Remote
from rowforge.torch_compat import tensors_of, tree_map_only, with_inductor

SAMPLED = 1 << 16  # Values of each gradient that are checked.


@dataclass(frozen=True)
class Case:
    kind: object
    preset: str
    optimizes: bool = True
    checked_share: int = 1  # The check's loss is that of the first 1/n of the rows, so that float64 fits in memory.


CASES = {
    "dlrm": Case(dlrm, "dump"),
    "dcn": Case(dcn, "dump"),
    "tokenizer": Case(shape_tokenizer, "dump", checked_share=4),
    "wukong": Case(wukong, "dump", optimizes=False, checked_share=16),
    "wukong-requests": Case(wukong, "requests", optimizes=False, checked_share=16),
}


@torch.no_grad()
def steady_relus(model, inputs):
    """Leaves each unit always on or off. Else bfloat16 flips so many that even eager's gradients are adrift."""

    def shift(layer, _, output):
        signs = 1 - 2 * (torch.arange(output.shape[1], device=output.device) % 2)
        change = 8 * signs * output.std(0) - output.mean(0)
        layer.bias += change
        return output + change

    hooks = [layer.register_forward_hook(shift) for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    model(*inputs)
    for hook in hooks:
        hook.remove()


class Compiled(Exception):
    """Ends the first call before it takes the memory of a step."""


class Contender:
    def __init__(self, case, name, options):
        self.case, self.device, self.compiling = case, torch.device(options.device), name != "eager"
        self.share = 1 if options.small else case.checked_share
        self.half = torch.bfloat16 if self.device.type == "cuda" else None
        self.config = case.kind.PRESETS["small" if options.small else case.preset]
        if case.kind is shape_tokenizer:  # Compilers draw other random numbers than eager, so no check could pass.
            self.config = replace(self.config, noise=0.0, dropout=0.0)
        if case.kind is wukong and options.layers:
            self.config = replace(
                self.config, layers=(*self.config.layers[: options.layers - 1], self.config.layers[-1])
            )
        keep_freed_memory()  # Or most of a step on the CPU is page faults, in the tables' dense gradients.
        torch.manual_seed(0)
        with self.device:
            self.model = self.run = case.kind.build(self.config).train()
        self.inputs = [self.draw(seed) for seed in range(4 if case.optimizes else 1)]
        self.optimizer = torch.optim.SGD([x for x in self.model.parameters() if x.requires_grad], 1e-9, fused=True)
        self.cotangents, self.steps = None, 0
        if self.compiling:
            self.run = torch.compile(self.model, backend=partial(self.backend, name), dynamic=False, fullgraph=True)

    def draw(self, seed):
        torch.manual_seed(seed)
        with self.device:
            inputs = self.case.kind.example_inputs(self.config, seed=seed)
        learned = self.case.kind is wukong  # Its inputs are the embeddings.
        return tree_map_only(torch.Tensor, lambda x: x.requires_grad_(learned and x.is_floating_point()), inputs)

    def backend(self, name, module, inputs):
        from rowforge.backend import backend

        if name == "inductor":
            compiled = with_inductor(module, inputs)
        else:
            compiled = backend(module, inputs, options={"freeze": name == "rowforge-freeze"})

        def run(*args):
            if self.compiling:
                raise Compiled
            return compiled(*args)

        return run

    def compile(self):
        start = time.perf_counter()
        with suppress(Compiled), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            self.step()
        self.compiling = False
        self.park(True)
        return time.perf_counter() - start

    def step(self, optimize=True):
        inputs, self.steps = self.inputs[self.steps % len(self.inputs)], self.steps + 1
        with torch.autocast(self.device.type, self.half, enabled=bool(self.half)):
            results = [x for x in tensors_of(self.run(*inputs)) if x.requires_grad]
        self.cotangents = self.cotangents or [torch.randn_like(x) for x in results]
        torch.autograd.backward(results, self.cotangents)
        if optimize and self.case.optimizes:
            self.optimizer.step()
        self.optimizer.zero_grad()
        for x in tensors_of(inputs):
            x.grad = None
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def release(self):
        torch.cuda.empty_cache()

    def park(self, away):
        """On a GPU of 80 GB, a large case has to wait for its turn in host memory."""
        if self.case.kind is wukong and self.device.type == "cuda" and torch.cuda.mem_get_info()[1] < 100 * 2**30:
            for x in (*self.model.parameters(), *tensors_of(self.inputs)):
                x.data = x.data.to("cpu" if away else self.device)
        self.release()

    def peak_gib(self):
        """All that PyTorch has allocated during a step, with the weights and inputs."""
        self.step()
        if self.device.type != "cuda":
            return float("nan")
        torch.cuda.reset_peak_memory_stats()
        self.step()
        self.release()
        return torch.cuda.max_memory_allocated() / 2**30

    def turn(self, seconds, optimize):
        self.step(optimize)
        times, end = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            self.step(optimize)
            times.append(time.perf_counter() - start)
        self.release()
        return 1e3 * statistics.median(times)

    def check(self):
        biases = {name: x.clone() for name, x in self.model.state_dict().items() if name.endswith("bias")}
        if self.case.kind is dlrm and self.half:
            steady_relus(self.model, self.inputs[0])

        def head(tree):
            return tree_map_only(torch.Tensor, lambda x: x[: len(x) // self.share], tree)

        def sampled(model, run, half, prepare, crop=lambda found: found):
            @torch.enable_grad()
            def gradients(seed):
                _, found = differentiate(model, run, half, prepare(self.draw(seed)))
                count = sum(x.requires_grad for x in model.parameters())
                found = [*found[:count], *crop(found[count:])]
                return [x.flatten()[:: x.numel() // SAMPLED | 1].clone() for x in found]

            return gradients

        def wide(seed):
            double = copy.deepcopy(self.model).double()
            return sampled(double, double, None, lambda x: tree_map_only(torch.Tensor, widened, head(x)))(seed)

        eager = sampled(self.model, self.model, self.half, head)
        ours = sampled(self.model, lambda *x: head(self.run(*x)), self.half, lambda x: x, head)
        verdict = GradientReference(eager, wide, [(0,), (1,)]).judge(ours)
        self.model.load_state_dict(biases, strict=False)
        self.release()
        outcome = "passed" if verdict.passed else f"{'FAILED' if verdict.wrong else 'undecided'}: {verdict.reason}"
        return f"{outcome} (error {verdict.error:.2g}, eager's {verdict.eager_error:.2g})"

    def profile(self, lines):
        self.step()
        with torch.profiler.profile(record_shapes=True) as profile:
            self.step()
        self.release()
        cuda, by_shape = self.device.type == "cuda", profile.key_averages(group_by_input_shape=True)

        def listed(events):
            timed = [((e.self_device_time_total if cuda else e.self_cpu_time_total) / 1e3, e) for e in events]
            timed.sort(key=lambda pair: -pair[0])
            yield f"  {sum(ms for ms, _ in timed):8.3f} ms {sum(e.count for _, e in timed):5} in all"
            yield from (f"  {ms:8.3f} ms {e.count:5} {e.key[:150]} {e.input_shapes or ''}" for ms, e in timed[:lines])

        kernels = [e for e in profile.key_averages() if not cuda or e.device_type.name == "CUDA"]
        kernels = [e for e in kernels if not getattr(e, "is_user_annotation", False)]
        generated = [e for e in kernels if e.key.startswith("triton_")]
        products = [e for e in by_shape if e.key.endswith("mm") or e.key.startswith("rowforge::")]
        tables = {"Inductor's": generated, "Other kernels": [e for e in kernels if not e.key.startswith("triton_")]}
        tables |= {"By shape": products}
        return "\n".join(line for title, events in tables.items() for line in (f" {title}", *listed(events)))


def before_timing():
    """Called once, when every case has compiled and been checked. A caller can replace it, to wait for quiet."""


class Contest:
    """The contenders of one case. One that fails is reported and dropped."""

    def __init__(self, name, remotes, call):
        self.name, self.remotes, self.call = name, remotes, call

    def each(self, method, *arguments):
        found = {}
        for contender, remote in list(self.remotes.items()):
            try:
                found[contender] = self.call(remote, method, *arguments)
            except Failed as cause:
                print(f"{self.name} {contender}: {method} failed: {cause}", flush=True)
                if method != "check":
                    self.remotes.pop(contender).close()
        return found

    def check(self):
        self.compile_s = self.each("compile")
        self.each("park", False)
        self.peaks = self.each("peak_gib")
        for contender, verdict in self.each("check").items():
            print(f"{self.name} {contender}: gradients {verdict}", flush=True)
        self.each("park", True)

    def time(self, options):
        self.each("park", False)
        for optimize in (True, False) if CASES[self.name].optimizes else (False,):
            rounds = [self.each("turn", options.seconds, optimize) for _ in range(options.rounds)]
            times = {contender: [found[contender] for found in rounds] for contender in self.remotes}
            for contender, ms in times.items():
                base, median = next(iter(times)), statistics.median(ms)
                print(
                    f"{self.name:16}{'with SGD' if optimize else 'no update':10}{contender:16}{median:9.3f} ms "
                    f"({min(ms):.3f} to {max(ms):.3f})  {statistics.median(times[base]) / median:.2f}x of {base}  "
                    f"peak {self.peaks[contender]:.2f} GiB  compiled in {self.compile_s[contender]:.0f} s",
                    flush=True,
                )
        for contender, table in self.each("profile", 30).items() if options.profile else ():
            print(f"{self.name} {contender}: one step\n{table}", flush=True)
        for remote in self.remotes.values():
            remote.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--contenders", help="Among eager, inductor, rowforge and rowforge-freeze; the first is the base."
    )
    parser.add_argument("--small", action="store_true", help="The small presets.")
    parser.add_argument("--layers", type=int, choices=(1, 2, 3), help="A shallower Wukong, which compiles sooner.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="Of one turn.")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--limit", type=float, default=3600, help="Seconds for the whole run.")
    parser.add_argument("--logs", type=Path, help="A folder for what each process prints.")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")
    start = time.monotonic()

    def call(remote, method, *arguments):
        remote.timeout_s = max(0, start + options.limit - time.monotonic())
        return remote.call(method, *arguments)

    with ExitStack() as stack:
        logs = options.logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        threads, cases = stack.enter_context(ThreadPoolExecutor(4 * len(CASES))), {}
        for name in options.cases or CASES:
            usual = ["inductor" if options.device == "cuda" else "eager", "rowforge"]
            usual += ["rowforge-freeze"] if name == "tokenizer" else []
            cases[name] = {}
            for contender in options.contenders.split(",") if options.contenders else usual:
                remote = Remote(
                    partial(Contender, CASES[name], contender, options), logs / f"{name}.{contender}.log", 0
                )
                cases[name][contender] = stack.enter_context(closing(remote))
        compiling = {x: threads.submit(call, x, "compile") for remotes in cases.values() for x in remotes.values()}
        wait(compiling.values())
        print(f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} of {os.cpu_count()} CPUs")

        def answer(remote, method, *arguments):
            return compiling[remote].result() if method == "compile" else call(remote, method, *arguments)

        contests = [Contest(name, remotes, answer) for name, remotes in cases.items()]
        for contest in contests:
            contest.check()
        print(f"Checked at {time.monotonic() - start:.0f} s", flush=True)
        before_timing()
        for contest in contests:
            contest.time(options)


if __name__ == "__main__":
    main()
