"""Reads runs/run with each of TensorBoard's readers, now and again after a line of input.

It then prints what they hold, and what new readers do, as a JSON object of curves for each.
"""

import json
import sys
import time

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.context import RequestContext
from tensorboard.data.server_ingester import SubprocessServerDataIngester, get_server_binary
from tensorboard.util.grpc_util import ChannelCredsType
from tensorboard.util.tensor_util import make_ndarray


def classic():
    reader = event_accumulator.EventAccumulator("runs/run")
    return lambda: {
        tag: [(it.step, it.value) for it in reader.Scalars(tag)]
        for tag in reader.Reload().Tags()["scalars"]
    }


def of_plugins():
    reader = plugin_event_accumulator.EventAccumulator("runs/run")
    return lambda: {
        tag: [(it.step, make_ndarray(it.tensor_proto).item()) for it in reader.Tensors(tag)]
        for tag in reader.Reload().Tags()["tensors"]
    }


def data_server():
    options = {"reload_interval": 1, "channel_creds_type": ChannelCredsType.LOCAL}
    server = SubprocessServerDataIngester(get_server_binary(), "runs", **options)
    server.start()

    def read():
        query = {"experiment_id": "", "plugin_name": "scalars", "downsample": 1000}
        runs = server.data_provider.read_scalars(RequestContext(), **query)
        curves = runs.get("run", {})
        return {tag: [(it.step, it.value) for it in curves[tag]] for tag in curves}

    return read


def up_to(step, read):
    """The data server loads in the background."""
    for _ in range(300):
        curves = read()
        if len(curves) == 8 and curves["val_loss"][-1][0] >= step:
            break
        time.sleep(0.1)
    return curves


KINDS = [classic, of_plugins, data_server]
running = {f"a running {kind.__name__}": kind() for kind in KINDS}
print(min(up_to(1, read)["train_loss"][-1][0] for read in running.values()), flush=True)
last_step = int(sys.stdin.readline())
new = {f"a new {kind.__name__}": kind() for kind in KINDS}
print(json.dumps({name: up_to(last_step, read) for name, read in (running | new).items()}))
