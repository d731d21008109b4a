import itertools
import random

from rowforge.gpu.indices import Atom, Index, flatten, unflatten


def test_a_reshaped_place_is_the_same_element():
    draw = random.Random(0)
    for _ in range(100):
        shape = [draw.randint(1, 5) for _ in range(3)]
        other = draw.sample(shape, 3)
        place = tuple(Index.of(Atom(name, extent)) for name, extent in zip("abc", shape, strict=True))
        moved = unflatten(flatten(place, shape), other)
        points = [dict(zip("abc", point, strict=True)) for point in itertools.product(*map(range, shape))]
        found = [tuple(eval(str(index), point) for index in moved) for point in points]
        assert found == list(itertools.product(*map(range, other)))


def test_a_dense_address_needs_no_division():
    row = Index.of(Atom("row", None))
    assert flatten(unflatten(row, [None, 7, 3]), [None, 7, 3]) == row


def test_an_address_past_32_bits_is_worked_out_in_64():
    place = Index.of(Atom("row", 2**26)), Index.of(Atom("column", 64))
    assert str(flatten(place, [2**26, 32])).count(".to(tl.int64)") == 2
    assert "int64" not in str(flatten(place, [2**26, 16]))
