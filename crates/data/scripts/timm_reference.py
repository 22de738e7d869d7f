"""Writes scikit-image's photos and timm's inputs for them: timm_reference.py FOLDER

FOLDER/cases.json lists each photo, the transform's settings, and a file of f32 values, channels
last. The test `preprocessing_matches_timm` runs this script.
"""

import json
import sys
from pathlib import Path

import skimage
from PIL import Image
from timm.data import create_transform

PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "camera.png", "retina.jpg"]
SETTINGS = [
    (224, 224, 0.95, "bicubic", "center"),
    (224, 224, 0.875, "bilinear", "center"),
    (299, 299, 0.875, "bicubic", "center"),
    (288, 288, 1.0, "bicubic", "center"),
    (160, 257, 0.9, "bicubic", "center"),
    (224, 224, 0.9, "bicubic", "squash"),
    (160, 257, 1.0, "bilinear", "squash"),
    (224, 224, 1.0, "bicubic", "border"),
    (160, 257, 0.9, "bicubic", "border"),
]


def main() -> None:
    folder = Path(sys.argv[1])
    cases: list[tuple[str, str, int, int, float, str, str]] = []
    for name in PHOTOS:
        photo = Path(skimage.data_dir) / name
        for height, width, crop, interpolation, mode in SETTINGS:
            size = (3, height, width)
            transform = create_transform(
                size, crop_pct=crop, interpolation=interpolation, crop_mode=mode
            )
            values = folder / f"{len(cases)}.f32"
            transform(Image.open(photo).convert("RGB")).permute(1, 2, 0).numpy().tofile(values)
            cases.append((str(photo), str(values), height, width, crop, interpolation, mode))
    (folder / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main()
