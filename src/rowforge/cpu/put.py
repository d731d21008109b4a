"""Emits a `Put`, an element at a time, so that of two writes to one place the last stays."""

from rowforge.cpu.expressions import Cursor, Scope, Spot
from rowforge.rows.ir import Put


def emit_put(scope: Scope, step: Put) -> None:
    with scope.code.loop(0, scope.rows * step.out.size) as position:
        cursor, spot = Cursor(scope, lambda view: scope.nth(view, position, len(view.shape)), -1), Spot((0,), 1)
        (cursor.address(step.out, spot) + cursor.load(step.offset, spot)).store(cursor.evaluate(step.value, spot))
