"""From LLVM IR to an object file, and from an object file to a function in this process."""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any

import llvmlite
from llvmlite import binding

from rowforge.cpu import driver, threads
from rowforge.cpu.target import Target
from rowforge.rows.ir import Program
from rowforge.runtime.cache import cached

binding.initialize_native_target()
binding.initialize_native_asmprinter()
# The older linker maps code and constants apart, and aborts the process if they land 2 GiB from each other.
_jit = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
_libraries = itertools.count()


def object_code(source: Any, target: Target) -> bytes:
    machine = target_machine(target)
    return machine.emit_object(optimize(source, machine))


def optimize(source: Any, machine: Any) -> Any:
    module = binding.parse_assembly(str(source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()  # The emitters have done the rest of what O2 would do.
    for name in ("sroa", "simplify_cfg", "loop_rotate", "instruction_combine", "simplify_cfg"):
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module


def target_machine(target: Target) -> Any:
    features = ",".join(f"+{feature}" for feature in target.needs)
    triple = binding.Target.from_default_triple()
    return triple.create_target_machine(target.cpu, features, reloc="pic", codemodel="small")


def load(program: Program, target: Target) -> Any:
    return load_module(program, lambda: driver.emit(program, target), target)


def load_module(subject: Any, emit: Callable[[], Any], target: Target) -> Any:
    """`subject` decides what `emit` gives. Calling the result releases the GIL."""
    key = repr((subject, target, binding.get_process_triple(), llvmlite.__version__, binding.llvm_version_info))
    builder = binding.JITLibraryBuilder().add_object_img(cached(key, lambda: object_code(emit(), target)))
    for name, address in threads.openmp_symbols().items():
        builder.import_symbol(name, address)
    library = builder.add_current_process().export_symbol(driver.ENTRY).link(_jit, f"rowforge{next(_libraries)}")
    function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(library[driver.ENTRY])
    function.library = library  # type: ignore[attr-defined]  # The code is unloaded with it.
    return function
