"""The strength and the speed of the Othello player."""

import re
from statistics import median

from . import data
from .tools import (
    Rows,
    find,
    options,
    pick,
    program,
    scratch,
    script,
    shardwise,
    some,
    spread,
    table,
)


@table("othello", "Net | Thinks for | GRhino's level | Won, drawn, lost | Score")
def against_grhino() -> Rows:
    rhino, untrained = program("/usr/games/gtp-rhino"), scratch()
    shardwise("othello train --minutes 0 -o", untrained)
    matches: list[tuple[str, object, str, str, int]] = [
        ("Embedded", "default", "5 seconds a game", f"--minutes {5 / 60},0", 4),
        ("Embedded", "default", "16 simulations", "--sims 16", 3),
        ("Embedded", "default", "No search, not even at the end", "--sims 0 --exact 0", 1),
        ("Untrained", untrained, "16 simulations", "--sims 16", 1),
    ]
    for name, net, thinking, flags, level in some(matches):
        games, peer = pick(100, 2), f"gtp:{rhino} -l {level}"
        match = shardwise(f"othello match {flags} --games {games} --balanced", net, peer)
        score = (match["wins"] + match["draws"] / 2) / games
        yield [name, thinking, level, "{wins}, {draws}, {losses}".format(**match), f"{score:.0%}"]


@table("othello", "What | Result")
def othello_speed() -> Rows:
    for empties in some([16, 20, 24]):
        solved = shardwise("othello solve", data.endgames(scratch(), pick(10, 2), empties))
        yield [
            f"Seconds to solve a random position of {empties} empty squares",
            spread([it["seconds"] for it in solved["positions"]], ".3f"),
        ]
    if not options.quick:
        output = script("othello.py race")
        rate = median(map(float, re.findall(r"self-play (\d+)/s", output)))
        yield ["Positions that a ResNet's self-play evaluates in a second", f"{rate:,.0f}"]
        yield ["Against PyTorch running the net alone", f"{find(r'ratio (.+)', output):.1f}×"]
