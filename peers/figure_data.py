"""The data that figures.py measures on, made from public packages."""

import random
import shutil
import subprocess
from pathlib import Path

import skimage
from othello_rules import OTHER, Board
from PIL import Image

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SETUP = "run peers/setup --figures"


class Missing(Exception):
    """This machine lacks what a measurement needs."""


def fashion_mnist() -> Path:
    if not FASHION_MNIST.exists():
        raise Missing(f"Fashion-MNIST is not installed: {SETUP}")
    return FASHION_MNIST


def program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise Missing(f"{name} is not installed: {SETUP}")


def text(folder: Path) -> Path:
    """The first million characters of the King James Bible."""
    whole = subprocess.check_output([program("bible"), "-l80", "Gen1:1-Rev22:21"], text=True)
    (folder / "bible.txt").write_text(whole[:1_000_000])
    return folder / "bible.txt"


def photos(folder: Path, count: int) -> Path:
    """JPEGs of 500×375 pixels and quality 90. A class is one photo of scikit-image, turned."""
    names = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"]
    for name in names:
        (own := folder / "photos" / Path(name).stem).mkdir(parents=True)
        photo = Image.open(Path(skimage.data_dir, name)).convert("RGB").resize((500, 375))
        for number in range(count // len(names)):
            # Exact copies would all stay in the training part.
            photo.rotate(number / 10).save(own / f"{number}.jpg", quality=90)
    return folder / "photos"


def endgames(folder: Path, count: int, empties: int) -> Path:
    """Positions of random games, as an OBF file."""
    rng, mark = random.Random(0), {"black": "X", "white": "O", "": "-"}
    lines: list[str] = []
    while len(lines) < count:
        board, colour = Board(), "black"
        while len(board.discs) < 64 - empties and (moves := board.moves(colour)):
            board.play(colour, rng.choice(moves))
            colour = OTHER[colour]
        if len(board.discs) == 64 - empties:
            squares = "".join(mark[board.discs.get(it, "")] for it in board.squares.values())
            lines.append(f"{squares} {mark[colour]}\n")
    (folder / "endgames.obf").write_text("".join(lines))
    return folder / "endgames.obf"
