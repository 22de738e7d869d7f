"""How fast data is read, and how that grows with its size."""

import re

from . import data
from .tools import SECTIONS, Rows, example, output_of, pick, scratch, script, table


@table("loading", "One thread loads | With | In")
def loading() -> Rows:
    load_speed = example("load_speed")
    for name, folder, size, augmentation in [
        ("An image of Fashion-MNIST", data.fashion_mnist(), 28, "shift-flip"),
        ("A 500×375 JPEG", data.photos(scratch(), pick(240, 40)), 224, "crop-flip"),
        ("A 4000×3000 JPEG", data.photos(scratch(), pick(40, 8), (4000, 3000)), 224, "crop-flip"),
    ]:
        output = output_of(load_speed, folder, size, augmentation)
        time, unit = re.findall(r"([\d.]+)(\S+) each", output)[-1]
        yield [name, f"`{augmentation}` to {size}×{size}", f"{float(time):.3g} {unit}"]


def scaling() -> None:
    print(script(f"scaling.py {pick('', 'text-epoch')}"), end="")


SECTIONS["scaling"] = [scaling]
