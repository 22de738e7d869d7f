"""Othello's rules, square by square, to hold shardwise's bitboards to."""

from collections.abc import Iterator

Square = tuple[int, int]
STEPS = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]
OTHER = {"black": "white", "white": "black"}


def name_of(square: Square) -> str:
    return f"{'ABCDEFGH'[square[1]]}{square[0] + 1}"


class Board:
    def __init__(self, side: int = 8) -> None:
        near, far = side // 2 - 1, side // 2
        self.squares = {name_of((r, c)): (r, c) for r in range(side) for c in range(side)}
        self.discs = dict.fromkeys([(near, near), (far, far)], "white")
        self.discs |= dict.fromkeys([(near, far), (far, near)], "black")

    def flips(self, colour: str, square: Square) -> Iterator[Square]:
        for down, right in STEPS:
            line = [(square[0] + down, square[1] + right)]
            while self.discs.get(line[-1]) == OTHER[colour]:
                line.append((line[-1][0] + down, line[-1][1] + right))
            if self.discs.get(line[-1]) == colour:
                yield from line[:-1]

    def moves(self, colour: str) -> list[str]:
        empty = ((name, at) for name, at in self.squares.items() if at not in self.discs)
        return [name for name, at in empty if any(self.flips(colour, at))]

    def play(self, colour: str, move: str) -> None:
        assert move in (self.moves(colour) or ["pass"]), f"{colour} may not play {move}"
        if move != "pass":
            square = self.squares[move]
            self.discs |= dict.fromkeys([square, *self.flips(colour, square)], colour)
