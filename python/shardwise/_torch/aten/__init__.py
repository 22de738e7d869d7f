"""The rules that import ATen's ops. Each takes a `Context` and then the op's own arguments."""

from importlib import import_module

from .registry import RULES, TAKES_CONSTANTS

__all__ = ["RULES", "TAKES_CONSTANTS", "listing"]

_MODULES = (
    *("arithmetic", "activations", "reductions", "views", "indexing", "creation"),
    *("products", "images", "norms", "attention", "recurrent", "losses"),
)
# Each module's ops, without their overloads.
_OPS: dict[str, list[str]] = {}
for _module in _MODULES:
    _known = set(RULES)
    import_module(f".{_module}", __name__)
    _OPS[_module] = sorted({name.partition(".")[0] for name in RULES.keys() - _known})


def listing() -> str:
    """The ops that have a rule, as the manual lists them: without PyTorch's private ones."""
    public = {title: [it for it in ops if it[0] != "_"] for title, ops in _OPS.items()}
    return "\n".join(f"- **{title.title()}:** {', '.join(ops)}" for title, ops in public.items())
