"""The little statistics that the gate needs."""

from math import comb, sqrt

_Z = 1.959964  # For 95%.


def wilson(passes: int, trials: int) -> tuple[float, float]:
    centre, scale = passes + _Z**2 / 2, trials + _Z**2
    half = _Z * sqrt(passes * (trials - passes) / trials + _Z**2 / 4)
    return max(0, round((centre - half) / scale, 4)), min(1, round((centre + half) / scale, 4))


def chance_of_drop(then: tuple[int, int], now: tuple[int, int]) -> float:
    """Fisher's exact test, on passes and trials: how likely so many failures are now, if nothing has changed."""
    trials, failed_now = now[1], now[1] - now[0]
    failed = failed_now + then[1] - then[0]
    ways = sum(comb(trials, k) * comb(then[1], failed - k) for k in range(failed_now, min(failed, trials) + 1))
    return ways / comb(trials + then[1], failed)
