"""Writes the embedded sample of Fashion-MNIST: embed_sample.py FOLDER_OF_IDX_FILES

The sample is one lossless sheet of 28x28 tiles. Column k holds class k: the first 600 of its
training images, then the first 100 of its test images. Needs NumPy and Pillow.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image

SIDE, CLASSES = 28, 10


def tiles(folder: Path, part: str, per_class: int) -> npt.NDArray[np.uint8]:
    """Returns the first images of each class, side by side, as rows of pixels."""

    def read(name: str, header: int) -> npt.NDArray[np.uint8]:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, SIDE, SIDE)
    labels = read("labels-idx1", 8)
    columns = [images[labels == k][:per_class] for k in range(CLASSES)]
    return np.hstack([column.reshape(-1, SIDE) for column in columns])


def main() -> None:
    folder = Path(sys.argv[1])
    sheet = np.vstack([tiles(folder, "train", 600), tiles(folder, "t10k", 100)])
    target = Path(__file__).parent.parent / "assets" / "fashion-mnist.png"
    Image.fromarray(sheet).save(target, optimize=True)


if __name__ == "__main__":
    main()
