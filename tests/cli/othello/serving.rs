use std::io::{Read, Write};
use std::net::TcpStream;

use crate::running::Running;
use crate::support::{Place, assert_mentions};

struct Server {
    _running: Running,
    address: String,
}

impl Server {
    fn start(place: &Place, flags: &str) -> Self {
        let mut running = Running::start(place, &format!("othello serve --port 0 {flags}"));
        let said = running.hear("play at");
        let address = said.split('/').nth(2).unwrap().to_owned();
        Self { _running: running, address }
    }

    fn send(&self, request: &str) -> String {
        let (mut stream, mut response) =
            (TcpStream::connect(&self.address).unwrap(), String::new());
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    fn post(&self, headers: &str, command: &str) -> String {
        self.send(&format!(
            "POST / HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{command}",
            command.len()
        ))
    }

    fn new_visitor(&self) -> String {
        let page = self.send("GET / HTTP/1.1\r\n\r\n");
        format!(
            "Cookie: theme=dark; {}\r\n",
            page.split("Set-Cookie: ").nth(1).unwrap().split(';').next().unwrap()
        )
    }
}

#[test]
fn visitors_have_games_of_their_own_within_bounds() {
    let place = Place::new();
    let server = Server::start(&place, "--max-games 3 --max-seconds 0.2");
    assert!(server.address.starts_with("127.0.0.1:"));
    // A client that says nothing holds up nobody.
    let _silent = TcpStream::connect(&server.address).unwrap();
    let (first, second) = (server.new_visitor(), server.new_visitor());
    for visitor in [&first, &second, ""] {
        assert!(server.post(visitor, "7 play b d3\n").ends_with("\r\n\r\n=7 \n\n"));
        assert_mentions(&server.post(visitor, "play b d3"), &["200 OK", "? illegal move"]);
    }
    assert_mentions(&server.post(&server.new_visitor(), "name"), &["503", "too many games"]);

    // The game remembers the visitor's colour, and the next one does not.
    for (command, human) in [("shardwise-human w", "\"white\""), ("clear_board", "null")] {
        server.post(&second, command);
        assert_mentions(&server.post(&second, "shardwise-state"), &[&format!("\"human\":{human}")]);
    }

    // Only the bound on a search's time lets this end.
    for command in
        ["boardsize 6", "shardwise-strength 200000 30", "play b c2", "play w b2", "genmove b"]
    {
        assert_mentions(&server.post(&first, command), &["\r\n\r\n= "]);
    }
    assert_mentions(&server.post(&first, &"x".repeat(100_000)), &["413"]);
    assert_mentions(&server.post(&format!("X: {}\r\n", "x".repeat(100_000)), "name"), &["431"]);
    assert_mentions(&server.post(&first, "name\nname"), &["400", "one GTP command"]);
    assert_mentions(&server.post("Sec-Fetch-Site: cross-site\r\n", "clear_board"), &["403"]);
    assert_mentions(&server.send("GET /Cargo.toml HTTP/1.1\r\n\r\n"), &["404"]);
    assert_mentions(&server.send("\u{1}\r\n\r\n"), &["400"]);

    let port = server.address.split(':').nth(1).unwrap();
    place.refuses(&format!("othello serve --port {port}"), 1, &["cannot listen", "--port"]);
}

#[test]
#[ignore = "needs Chromium, and a Python, named by $PYTHON, with Playwright"]
fn a_whole_game_with_a_pass_is_played_on_the_page() {
    let place = Place::new();
    let server = Server::start(&place, "");
    super::run_peer("othello_page.py", &[&format!("http://{}/", server.address)]);
}
