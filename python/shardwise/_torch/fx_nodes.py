"""What the nodes of Dynamo's graphs say of themselves."""

import re

from torch import fx

_STATE_CHANGES = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast"}


def changes_state(node: fx.Node) -> bool:
    """Whether it switches autograd or autocast on or off."""
    return getattr(node.target, "__name__", "") in _STATE_CHANGES


def is_checkpoint(node: fx.Node) -> bool:
    """Whether it calls a graph whose activations are computed again for the gradient."""
    return str(node.target) == "tag_activation_checkpoint"


def is_telemetry(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "_log_api_usage_once"


def needs_pytorch_throughout(module: fx.GraphModule) -> bool:
    """Within a transform of functorch, any tensor may be one that only PyTorch understands."""
    homes = (getattr(node.target, "__module__", None) or "" for node in module.graph.nodes)
    return any("functorch" in it or "forward_ad" in it for it in homes)


def layer_of(node: fx.Node) -> str:
    """The module's path, as in `L['self'].layers.0.fc`, from its root on."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path = stack[-1][0] if stack else node.name
    return ".".join(it for it in re.findall(r"\w+", path)[2:] if it != "_modules") or node.name


def line_of(node: fx.Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return ":".join(frames[-1]) if frames else ""
