"""Numbers as the commands print them."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(value: float) -> str:
    """To three significant digits, or all of a larger number's."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def scaled(value: float, units: tuple[str, ...], step: int) -> str:
    power = max((k for k in range(len(units)) if value >= step**k), default=0)
    return f"{figure(value / step**power) if power else value} {units[power]}"


def size(number_of_bytes: int) -> str:
    return scaled(number_of_bytes, ("B", "KiB", "MiB", "GiB", "TiB"), 1024)


def arithmetic(flops: int) -> str:
    return scaled(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"), 1000)
