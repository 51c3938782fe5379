"""Sizes and durations as people read them."""


def human_size(count: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count:.0f} B"


def human_time(seconds: float) -> str:
    minutes = seconds / 60
    if minutes > 90:
        return f"{seconds / 3600:.1f} h"
    if seconds > 90:
        return f"{minutes:.0f} min"
    return f"{max(seconds, 1):.0f} s"
