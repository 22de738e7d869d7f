from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

# By the op's name and overload. A rule also serves the form of its op that works in place.
RULES: dict[str, Callable[..., Any]] = {}
# These get their constant operands as PyTorch tensors, which may be empty.
TAKES_CONSTANTS: set[str] = set()


def rule(names: str, takes_constants: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule for the overloads in `names`, which spaces separate."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        TAKES_CONSTANTS.update(names.split() if takes_constants else ())
        return function

    return register
