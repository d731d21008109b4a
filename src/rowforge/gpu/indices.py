"""Index arithmetic for generated kernels. Triton vectorizes a load only if its address is plainly linear."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Atom:
    """An integer in [0, bound) wherever all of its masks hold. Other lanes hold anything, and must not be loaded."""

    text: str
    bound: int | None
    masks: frozenset[str] = frozenset()
    across: bool = False  # Whether it varies along a tile's columns.
    start: int | None = None  # For a run of columns, the first of them.
    whole: "tuple[Index, Atom] | None" = None  # For a remainder, what was divided, and the quotient.


@dataclass(frozen=True)
class Index:
    """A sum of multiples of atoms, and an offset."""

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(atom: Atom) -> "Index":
        return Index(((atom, 1),))

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        terms = dict(self.terms)
        for atom, factor in other.terms:
            terms[atom] = terms.get(atom, 0) + factor
        ordered = sorted(terms.items(), key=lambda term: (term[0].across, term[0].text))
        return Index(tuple(term for term in ordered if term[1]), self.offset + other.offset)

    def __mul__(self, scale: int) -> "Index":
        return Index(tuple((atom, factor * scale) for atom, factor in self.terms), self.offset * scale)

    def __str__(self) -> str:
        # Atoms without a bound have 64 bits already. The others may have 32.
        reach = self.offset + sum((atom.bound - 1) * factor for atom, factor in self.terms if atom.bound)
        widen = ".to(tl.int64)" if reach >= 2**31 else ""
        terms = [atom.text + widen + (f" * {factor}" if factor != 1 else "") for atom, factor in self.terms]
        return " + ".join([str(self.offset), *terms] if self.offset or not terms else terms)

    @property
    def masks(self) -> frozenset[str]:
        return frozenset(mask for atom, _ in self.terms for mask in atom.masks)

    @property
    def across(self) -> bool:
        return any(atom.across for atom, _ in self.terms)

    @property
    def bound(self) -> int | None:
        if any(atom.bound is None for atom, _ in self.terms):
            return None
        return self.offset + 1 + sum(((atom.bound or 1) - 1) * factor for atom, factor in self.terms)

    def divided(self, divisor: int) -> "tuple[Index, Index]":
        """The quotient and the remainder."""
        even = Index(tuple((a, f // divisor) for a, f in self.terms if f % divisor == 0), self.offset // divisor)
        rest = Index(tuple((a, f) for a, f in self.terms if f % divisor), self.offset % divisor)
        if rest.bound is not None and rest.bound <= divisor:
            return even, rest
        bound = rest.bound and (rest.bound - 1) // divisor + 1
        quotient = Atom(f"(({rest}) // {divisor})", bound, rest.masks, rest.across)
        remainder = Atom(f"(({rest}) % {divisor})", divisor, rest.masks, rest.across, whole=(rest, quotient))
        return even + Index.of(quotient), Index.of(remainder)

    def rejoined(self) -> "Index":
        """With `x // d * d + x % d` as `x` again."""
        factors = dict(self.terms)
        for atom, factor in self.terms:
            if atom.whole and atom.bound and factors.get(atom.whole[1]) == factor * atom.bound:
                parts = Index(((atom, -factor), (atom.whole[1], -factor * atom.bound)))
                return (self + parts + atom.whole[0] * factor).rejoined()
        return self


Place = tuple[Index, ...]


def flatten(place: Place, shape: Sequence[Any]) -> Index:
    """The first extent is never needed, which is what lets it vary from call to call."""
    flat = place[0] if place else Index()
    for index, extent in zip(place[1:], shape[1:], strict=True):
        flat = (flat * extent + index).rejoined()
    return flat


def unflatten(flat: Index, shape: Sequence[Any]) -> Place:
    place: list[Index] = []
    for extent in reversed(shape[1:]):
        flat, index = flat.divided(extent)
        place.insert(0, index)
    return (flat, *place) if shape else ()


def conjunction(masks: Iterable[str]) -> str:
    return " & ".join(f"({mask})" for mask in sorted(masks))


def power_of_two(extent: int) -> int:
    """The smallest that holds `extent`."""
    return 1 << max(extent - 1, 0).bit_length()
