#!/usr/bin/env python3
"""Plays on the page of `shardwise othello serve` in Chromium, by mouse, touch and keyboard.

othello_page.py URL [SCREENSHOT.png]
"""

import random
import shutil
import sys

from othello_rules import OTHER, Board, name_of
from playwright.sync_api import Browser, Page, expect, sync_playwright

DISCS = "cells => cells.map(it => [it.parentNode.id, it.classList[1]])"


def settled(page: Page, side: int = 8) -> tuple[Board, list[str]]:
    """Waits for the visitor's turn, and checks the page against a replay of its own moves."""
    expect(page.locator("#board")).to_have_attribute("aria-busy", "false", timeout=60_000)
    board, colour, moves = Board(side), "black", page.inner_text("#moves").split()
    for move in moves:
        board.play(colour, move)
        colour = OTHER[colour]
    shown = page.eval_on_selector_all("#board .black, #board .white", DISCS)
    assert dict(shown) == {name_of(square): disc for square, disc in board.discs.items()}
    legal = page.eval_on_selector_all(".legal", "cells => cells.map(it => it.id)")
    assert legal == board.moves(colour), (legal, moves)
    return board, moves


def by_keyboard(page: Page, board: Board, move: str) -> None:
    page.locator("#board [tabindex='0']").focus()
    row, column = board.squares[move]
    keys = ["Up"] * 7 + ["Left"] * 7 + ["Down"] * row + ["Right"] * column
    for key in keys:
        page.keyboard.press(f"Arrow{key}")
    page.keyboard.press("Enter")


def play_a_game(page: Page, rng: random.Random) -> list[str]:
    page.click("#new")
    board, moves = settled(page)
    while legal := board.moves("black"):
        move, made = rng.choice(legal), len(moves)
        match made // 2 % 3:
            case 0:
                page.click(f"#{move}")
            case 1:
                page.tap(f"#{move}")
            case _:
                by_keyboard(page, board, move)
        board, moves = settled(page)
        assert moves[made] == move
    black = list(board.discs.values()).count("black")
    lead = abs(2 * black - len(board.discs)) + 64 - len(board.discs)
    assert 2 * black < len(board.discs), "chance has beaten the net"
    expect(page.locator("#status")).to_have_text(f"White wins by {lead}.")
    expect(page.locator("#evaluation")).to_have_text(f"With perfect play: White by {lead}")
    return moves


def choose(page: Page, colour: str, side: int) -> None:
    page.select_option("#colour", colour)
    page.select_option("#size", str(side))


def choices_wait_for_the_next_game(browser: Browser, url: str) -> None:
    context = browser.new_context()
    page, tab = context.new_page(), context.new_page()
    page.goto(url)
    page.select_option("#strength", label="Intuition alone")
    settled(page)
    page.click("#D3")
    moves = settled(page)[1]

    choose(page, "white", 6)
    page.select_option("#strength", label="Quick")
    assert settled(page)[1] == moves
    page.reload()
    tab.goto(url)
    for each in (page, tab):
        assert settled(each)[1] == moves
        expect(each.locator("#side")).to_have_text("You play Black.")
        expect(each.locator("#colour")).to_have_value("white")
        expect(each.locator("#pending")).to_be_visible()

    # The visitor still moves, and takes back, as Black, whatever they choose meanwhile.
    move = settled(page)[0].moves("black")[0]
    page.click(f"#{move}")
    choose(page, "black", 4)
    choose(page, "white", 6)
    played = settled(page)[1]
    assert played[:3] == [*moves, move] and len(played) == 4
    # A tab that shows an older position catches up, and takes nothing back.
    tab.click("#undo")
    assert settled(tab)[1] == played
    page.click("#undo")
    assert settled(page)[1] == moves

    page.click("#new")
    opening = settled(page, side=6)[1]
    assert len(opening) == 1
    expect(page.locator("#pending")).to_be_hidden()
    tab.locator(".legal").first.click()
    assert settled(tab, side=6)[1] == opening
    expect(tab.locator("#side")).to_have_text("You play White.")
    page.select_option("#colour", "black")
    assert settled(page, side=6)[1] == opening

    # A visitor whom the server has forgotten gets the game that they chose.
    page.select_option("#size", "4")
    settled(page, side=6)
    context.clear_cookies()
    page.reload()
    assert settled(page, side=4)[1] == []


def a_finished_game_keeps_its_winner(page: Page, moves: list[str]) -> None:
    verdict = page.inner_text("#status")
    page.select_option("#colour", "white")
    assert settled(page)[1] == moves and page.inner_text("#status") == verdict


def storage_may_be_stale_or_forbidden(browser: Browser, url: str) -> None:
    for script in (
        "for (const id of ['colour', 'size', 'strength']) localStorage.setItem(id, 'gone')",
        "Object.defineProperty(window, 'localStorage', { get() { throw new Error('denied'); } })",
    ):
        page = browser.new_page()
        page.add_init_script(script)
        page.goto(url)
        assert settled(page)[1] == []
        page.select_option("#colour", "white")
        assert len(settled(page)[1]) == 1


def main(url: str, screenshot: str | None = None) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, other = browser.new_page(has_touch=True), browser.new_page()
        faults: list[object] = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: faults.append(line.text))
        page.goto(url)
        page.select_option("#strength", label="Quick")
        settled(page)

        page.click("#A1")
        assert settled(page)[1] == []
        for undo in (lambda: page.click("#undo"), lambda: page.keyboard.press("u")):
            page.click("#D3")
            assert len(settled(page)[1]) == 2
            expect(page.locator("#evaluation")).to_contain_text("The engine expects")
            if screenshot:
                page.screenshot(path=screenshot)
            undo()
            assert settled(page)[1] == []

        games = (play_a_game(page, random.Random(seed)) for seed in range(8))
        moves = next(game for game in games if "pass" in game)
        a_finished_game_keeps_its_winner(page, moves)

        other.goto(url)
        assert settled(other)[1] == []
        other.select_option("#size", "4")
        assert settled(other, side=4)[1] == []
        other.select_option("#colour", "white")
        assert len(settled(other, side=4)[1]) == 1
        page.reload()
        assert settled(page)[1] == moves and not faults, faults

        choices_wait_for_the_next_game(browser, url)
        storage_may_be_stale_or_forbidden(browser, url)


if __name__ == "__main__":
    main(*sys.argv[1:])
