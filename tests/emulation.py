"""Plain LLVM IR for the instructions that a machine may lack, so that every target's kernels run in CI."""

from dataclasses import replace

from llvmlite import ir

from rowforge.cpu import jit
from rowforge.cpu.code import BF16, F32, I8, I16, I32, S8, U8, Code, Pointer
from rowforge.cpu.target import AVX2, PORTABLE, TARGETS, runnable
from rowforge.rows.ir import Buffer, Product, Program, Role, Sum, wide


def one_product(dtype, weight, bits=None):
    matrix = Buffer(0, Role.WEIGHT, weight.dtype, tuple(weight.shape), fixed=True)
    x, out = Buffer(1, Role.INPUT, dtype, (1, weight.shape[1])), Buffer(2, Role.OUTPUT, wide(dtype), (1, len(weight)))
    return Program((matrix, x), (out,), (Product(out.view(), x.view(), matrix.view(), Sum(out.dtype), bits),))


def emulate(monkeypatch):
    """Returns stand-ins for the targets that this machine can't run."""
    real, machine, native = Code.intrinsic, jit.target_machine, runnable()
    basic = AVX2 if AVX2 in native else PORTABLE

    def intrinsic(code, name, result, *args):
        found = [function for key, function in _INSTRUCTIONS.items() if key in name and name.startswith("x86.")]
        return found[0](code, *args) if found and code.module.name == "emulated" else real(code, name, result, *args)

    def emit(program, target):
        driver = jit.driver._Driver(program, target)
        driver.module.name = "" if target in native else "emulated"
        return driver.emit()

    monkeypatch.setattr(Code, "intrinsic", intrinsic)
    monkeypatch.setattr(jit.driver, "emit", emit)
    monkeypatch.setattr(jit, "target_machine", lambda target: machine(target if target in native else basic))
    return [replace(target, name=f"emulated {target.name}") for target in TARGETS if target not in native]


def _grouped(products, group):
    parts = [products.shuffle(range(first, products.width, group)) for first in range(group)]
    return sum(parts[1:], parts[0])


def _bytes(values, weights):
    return U8.widen(values.bits_as(I8)) * S8.widen(weights.bits_as(I8))


def _vnni(code, sums, values, weights):
    return sums + _grouped(_bytes(values, weights), 4)


def _bfloat16(code, sums, values, weights):
    return sums + _grouped(BF16.widen(values.bits_as(I16)) * BF16.widen(weights.bits_as(I16)), 2)


def _convert(code, high, low):
    both = code.local(F32, 32)
    both.store(low)
    (both + 16).store(high)
    return BF16.narrow(both.load(32))


def _register(code, number, row):
    """For one thread only."""
    if "tiles" not in code.module.globals:
        tiles = ir.GlobalVariable(code.module, ir.ArrayType(I32, 8 * 256), "tiles")
        tiles.initializer, tiles.linkage, tiles.type = tiles.value_type(None), "internal", ir.PointerType()
    return Pointer(code, code.module.globals["tiles"], I32) + number.ir.constant * 256 + row * 16


def _load(code, number, address, stride):
    with code.loop(0, 16) as row:
        _register(code, number, row).store((address.of(I8) + row * stride).of(I32).load(16))


def _store(code, number, address, stride):
    with code.loop(0, 16) as row:
        (address.of(I8) + row * stride).of(I32).store(_register(code, number, row).load(16))


def _zero(code, number):
    with code.loop(0, 16) as row:
        _register(code, number, row).store(code.constant(0, I32, 16))


def _tiles(add, element):
    def multiply(code, sums, values, weights):
        with code.loop(0, 16) as row, code.loop(0, 16) as word:
            place, value = _register(code, sums, row).of(element), (_register(code, values, row) + word).load()
            place.store(add(code, place.load(16), value.splat(16), _register(code, weights, word).load(16)))

    return multiply


_INSTRUCTIONS = {
    "pmaddw.d": lambda code, a, b: _grouped(a.to(I32) * b.to(I32), 2),
    "pmadd.wd": lambda code, a, b: _grouped(a.to(I32) * b.to(I32), 2),
    "pmadd": lambda code, a, b: _grouped(_bytes(a, b), 2).min(32767).max(-32768).to(I16),
    "vpdpbusd": _vnni,
    "avx512bf16.dpbf16ps": _bfloat16,
    "cvtne2ps2bf16": _convert,
    "tileload": _load,
    "tilestore": _store,
    "tilezero": _zero,
    "tdpbusd": _tiles(_vnni, I32),
    "tdpbf16ps": _tiles(_bfloat16, F32),
    "ldtilecfg": lambda *_: None,
    "tilerelease": lambda *_: None,
}
