"""Numbers as people read them."""


def seconds(value: float) -> str:
    size = abs(value)
    if size < 0.001:
        return f"{value * 1e6:.0f} us" if size else "0"
    if size < 0.9995:
        return f"{value * 1e3:.1f} ms" if size < 0.00995 else f"{value * 1e3:.0f} ms"
    if size < 120:
        return f"{value:.2f} s" if size < 9.995 else f"{value:.1f} s"
    return f"{value / 60:.1f} min" if size < 7200 else f"{value / 3600:.1f} h"


def whole(value: float) -> str:
    return f"{value:,.0f}"


def percent(share: float) -> str:
    return f"{share * 100:.0f}%" if share >= 0.01 or share == 0 else "<1%"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
