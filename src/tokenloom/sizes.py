"""Large numbers, as people read them."""


def byte_size(count: int) -> str:
    """Such as 271 MB or 6.2 GB."""
    if count >= 999.5e6:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def parameter_size(count: int) -> str:
    """Such as 135M or 3.1B, and empty for 0."""
    if not count:
        return ""
    if count >= 999.5e6:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.0f}M" if count >= 1e6 else f"{count / 1e3:.0f}K"
