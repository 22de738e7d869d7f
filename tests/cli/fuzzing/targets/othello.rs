//! Othello's files and protocols.

use shardwise_othello::fuzzing::{games, gtp, http, nboard, obf};

use super::{Target, texts};

pub const GAMES: Target = Target {
    name: "games",
    seeds: || [texts(RECORDS), vec![wthor()]].concat(),
    read: |it, folder| games(it, &folder.join("games")),
};
pub const OBF: Target = Target { name: "obf", seeds: || texts(POSITIONS), read: |it, _| obf(it) };
pub const GTP: Target = Target { name: "gtp", seeds: || texts(GTP_TALKS), read: |it, _| gtp(it) };
pub const NBOARD: Target =
    Target { name: "nboard", seeds: || texts(NBOARD_TALKS), read: |it, _| nboard(it) };
pub const HTTP: Target = Target { name: "http", seeds: || texts(REQUESTS), read: |it, _| http(it) };

const RECORDS: &[&str] = &[
    "(;GM[Othello]PB[a\\]b]BO[4 ---- -O*- -*O- ---- *]B[B1]W[A1/1.5/2]B[A2]W[C1]B[D4]W[A3];)",
    "Games\r\n1 (;gm[reversi] TY[8] B[f5//0.1] W[f6];)\r\n(;BO[4 *O-- ---- ---- ---- O]W[PA]B[C1];)",
    "[Black \"A \\\"B\"]\n[Result \"33-31\"]\n\n1. F5 {best} d6 (1... f6 $2) 2.c3! 33-31\n\n\
     [FEN \"8/8/8/3ppp2/3Pp3/8/8/8 w\"]\n1... d6 *",
    "id,moves\r\n7,f5d6c3d3\r\n# next\r\nF5 F6 E6 +4\r\n",
];
const POSITIONS: &[&str] = &[
    "--XO-OX--XO----- O; A1:+2; B1:-4;\n..*O .O*. .*O. .... X % second\n",
    "board,side\r\n\"--------------OX----XO--------------\",\"X\"\r\n",
    "---------------------------OX------XO--------------------------- X D3:+0",
];
const GTP_TALKS: &[&str] = &[
    "1 protocol_version\r\nset_game Othello\nlist_commands\nknown_command name\nplay b d3 # best\n\
     showboard\nshardwise-state\nundo\nclear_board\nquit\n",
    "boardsize 4\nkomi 0.5\ntime_settings 60 5 2\ntime_left w 3 1\nshardwise-strength 8 4\n\
     play b b1\nplay white a1\nreg_genmove b\ngenmove b\nshardwise-evaluate\n",
    "play b e6\nplay w f4\nplay b e3\nplay w f6\nplay b g5\nplay w d6\nplay b e7\nplay w f5\n\
     play b c5\nplay w pass\nplay b pass\ngenmove w\nfinal_score\nundo\n",
];
const NBOARD_TALKS: &[&str] = &[
    "nboard 2\nset depth 2\nset contempt 0\nmove F5/1.0/2\nping 1\ngo\nhint 3\nlearn\n",
    "set game (;GM[Othello]TI[1:00/2]BO[4 ---- -O*- -*O- ---- *]B[B1//0.5]W[A1];)\r\nmove A2\r\nanalyze\r\nhint 2\r\n",
    "set game (;BO[4 *O-- ---- ---- ---- O];)\ngo\nmove C1\ngo\nhint 1\n",
];
const REQUESTS: &[&str] = &[
    "GET /?a=1 HTTP/1.1\r\nHost: localhost\r\nCookie: theme=dark; othello=1f\r\n\r\n",
    "POST / HTTP/1.0\nContent-Length: 9\nSec-Fetch-Site: same-origin\n\nshowboard",
];

fn wthor() -> Vec<u8> {
    let header = [20, 26, 1, 1, 1, 0, 0, 0, 0, 0, 0xcd, 7, 8, 0, 22, 0];
    [&header[..], &[1, 0, 2, 0, 3, 0, 33, 32, 56, 64, 33], &[0; 57]].concat()
}
