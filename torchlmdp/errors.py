"""The error and the warning that name a cause the user can act on, and checks that raise it."""

from math import inf, isfinite, nan
from numbers import Real


class InputError(ValueError):
    """A setting, an environment or a file cannot be used. The message says what to change."""


class ConvergenceWarning(RuntimeWarning):
    """A solver reached its iteration limit before its tolerance."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def whole(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, so that 1e4 counts as 10000; anything else is refused by `name`."""
    require(
        isinstance(value, Real) and not isinstance(value, bool) and least <= float(value) < inf,
        f"{name} must be a whole number of at least {least}, not {value!r}.",
    )
    require(value % 1 == 0, f"{name} must be a whole number, not {value!r}.")  # type: ignore
    return int(value)  # type: ignore[call-overload]


def number(
    name: str, value: object, low: float = 0.0, high: float = inf, *, above: bool = False
) -> float:
    """`value` as a finite float in [low, high], or (low, high] with `above`."""
    valid = isinstance(value, Real) and not isinstance(value, bool) and isfinite(value)
    result = float(value) if valid else nan  # type: ignore[arg-type]
    bounds = f"{'above' if above else 'of at least'} {low:g}"
    bounds += f" and at most {high:g}" if high < inf else ""
    require(
        (low < result if above else low <= result) and result <= high,
        f"{name} must be a number {bounds}, not {value!r}.",
    )
    return result


def checked_seed(name: str, value: object) -> int:
    """Torch's generator reads 32 bits, so a larger seed would repeat a smaller one's stream."""
    seed = whole(name, value, 0)
    require(seed < 2**32, f"{name} must be below 2**32, not {value!r}.")
    return seed
