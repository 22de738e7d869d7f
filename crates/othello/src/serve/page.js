// The server keeps the game and knows the rules. This shows its state and sends it GTP commands.

const element = (id) => document.getElementById(id);
const board = element("board");
const DISCS = { X: "black", O: "white", "-": "empty" };
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const SETTINGS = ["strength", "colour", "size"];

let state = null;
let queue = Promise.resolve();
let queued = 0;

const human = () => state.human;
/** What the next game will be. The one in progress keeps its own colour and board. */
const choices = () => ({ colour: element("colour").value, size: Number(element("size").value) });
const capital = (word) => word[0].toUpperCase() + word.slice(1);
const isOwnMove = ([colour, vertex]) => colour === human() && vertex !== "pass";

async function gtp(command) {
  const response = await fetch(".", { method: "POST", body: command });
  const reply = (await response.text()).trim();
  if (!reply.startsWith("=")) throw new Error(reply.replace(/^\? /, ""));
  return reply.slice(1).trim();
}

/** Does `action` after those before it, and then plays on until it is the visitor's turn. */
function act(action) {
  queued += 1;
  board.ariaBusy = "true";
  queue = queue.then(async () => {
    try {
      await action();
      await playOn();
    } catch (error) {
      element("status").textContent = `That did not work: ${error.message}`;
    }
    queued -= 1;
    board.ariaBusy = String(queued > 0);
    if (queued === 0) evaluate();
  });
}

const fetchState = async () => JSON.parse(await gtp("shardwise-state"));

/** Does `action` unless another tab, or a restart of the server, has changed what is shown. */
function actOnShown(action) {
  act(async () => {
    if (JSON.stringify(await fetchState()) === JSON.stringify(state)) await action();
  });
}

async function begin({ colour, size }) {
  await gtp(`boardsize ${size}`);
  await gtp(`shardwise-human ${colour}`);
}

/** The server's game. One that the visitor has not joined yet becomes what they have chosen. */
async function ownGame() {
  const game = await fetchState();
  if (game.human !== null) return game;
  await (game.moves.length > 0 ? gtp(`shardwise-human ${choices().colour}`) : begin(choices()));
  return fetchState();
}

async function playOn() {
  for (;;) {
    state = await ownGame();
    await gtp(`shardwise-strength ${element("strength").value}`);
    show();
    if (state.result !== null || (state.turn === human() && state.legal.length > 0)) return;
    // The pause lets a move be seen before the next one turns its discs again.
    const pause = new Promise((resolve) => setTimeout(resolve, 300));
    await gtp(state.legal.length > 0 ? `genmove ${state.turn}` : `play ${state.turn} pass`);
    await pause;
  }
}

async function evaluate() {
  const asked = state;
  const reply = await gtp("shardwise-evaluate").catch(() => null);
  if (reply === null || state !== asked) return;
  const { value, lead, exact } = JSON.parse(reply);
  const discs = Math.abs(Math.round(lead));
  const verdict = discs === 0 ? "a draw" : `${lead > 0 ? "Black" : "White"} by ${discs}`;
  element("bar").style.width = `${50 + 50 * value}%`;
  element("evaluation").textContent = `${exact ? "With perfect play:" : "The engine expects"} ${verdict}`;
}

function buildBoard(side) {
  board.replaceChildren();
  for (let row = 0; row < side; row++) {
    const line = board.appendChild(document.createElement("div"));
    line.role = "row";
    for (let column = 0; column < side; column++) {
      const cell = line.appendChild(document.createElement("button"));
      const letter = "ABCDEFGH"[column];
      const edge = (row === 0 ? letter : "") + (column === 0 ? row + 1 : "");
      Object.assign(cell, { id: letter + (row + 1), role: "gridcell", tabIndex: row + column === 0 ? 0 : -1 });
      Object.assign(cell.dataset, { row, column, edge });
      cell.appendChild(document.createElement("i"));
    }
  }
}

function show() {
  if (board.children.length !== state.rows.length) buildBoard(state.rows.length);
  const last = state.moves.findLast(([, vertex]) => vertex !== "pass")?.[1];
  for (const cell of board.querySelectorAll("button")) {
    const disc = DISCS[state.rows[cell.dataset.row][cell.dataset.column]];
    const isLegal = state.turn === human() && state.legal.includes(cell.id);
    cell.firstChild.className = `disc ${disc}`;
    cell.classList.toggle("legal", isLegal);
    cell.classList.toggle("last", cell.id === last);
    cell.ariaLabel = `${cell.id}, ${isLegal ? "a legal move" : disc}`;
  }
  for (const colour of ["black", "white"]) {
    element(colour).textContent = board.querySelectorAll(`.${colour}`).length;
  }
  element("undo").disabled = !state.moves.some(isOwnMove);
  element("moves").textContent = state.moves.map(([, vertex]) => vertex).join(" ");
  element("status").textContent = describe();
  element("side").textContent = `You play ${capital(human())}.`;
  const { colour, size } = choices();
  element("pending").hidden = colour === human() && size === state.rows.length;
}

function describe() {
  if (state.result === 0) return "The game is drawn.";
  if (state.result !== null) {
    const winner = state.result > 0 ? "black" : "white";
    return `${winner === human() ? "You win" : `${capital(winner)} wins`} by ${Math.abs(state.result)}.`;
  }
  const [mover, vertex] = state.moves.at(-1) ?? [];
  const who = mover === human() ? "You" : capital(mover ?? "nobody");
  const before = !mover ? "" : vertex === "pass" ? `${who} had to pass. ` : `${who} played ${vertex}. `;
  return before + (state.turn === human() ? "Your move." : `${capital(state.turn)} is thinking…`);
}

function undo() {
  actOnShown(async () => {
    const kept = state.moves.findLastIndex(isOwnMove);
    for (let count = state.moves.length; kept >= 0 && count > kept; count--) await gtp("undo");
  });
}

board.addEventListener("click", ({ target }) => {
  const cell = target.closest(".legal");
  if (cell && queued === 0) actOnShown(() => gtp(`play ${human()} ${cell.id}`));
});

board.addEventListener("focusin", ({ target }) => {
  for (const cell of board.querySelectorAll("button")) cell.tabIndex = cell === target ? 0 : -1;
});

board.addEventListener("keydown", (event) => {
  if (!(event.key in STEPS)) return;
  const [down, right] = STEPS[event.key];
  const { row, column } = event.target.dataset;
  board.children[Number(row) + down]?.children[Number(column) + right]?.focus();
  event.preventDefault();
});

document.addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey, target }) => {
  if (key.toLowerCase() === "u" && !(ctrlKey || metaKey || altKey) && target.tagName !== "SELECT") undo();
});

element("undo").addEventListener("click", undo);
element("new").addEventListener("click", () => {
  const chosen = choices();
  act(() => begin(chosen));
});

/** The result of `use`, or null in a browser that forbids storage. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

for (const id of SETTINGS) {
  const select = element(id);
  const stored = withStorage((storage) => storage.getItem(id));
  if ([...select.options].some(({ value }) => value === stored)) select.value = stored;
  select.addEventListener("change", () => {
    withStorage((storage) => storage.setItem(id, select.value));
    actOnShown(async () => {
      // Before the first move there is no game to spoil.
      if (state.moves.length === 0) await begin(choices());
    });
  });
}
act(() => {});
