// The pool's figures, and a page of its blocks.

import { byId, counted, element, number, setText } from "./dom.js";

const CACHED = -1;
const RATE_SECONDS = 2;
const STATES = ["free", "cached", "owned", "shared"];
const FIGURES = [...STATES, "running", "waiting", "prefix_hit_tokens", "saved", "preemptions"];
const map = byId("map");
let recent = []; // The readings of the last few seconds.
let pageSize = 1;

export const firstBlock = () => ((byId("page").valueAsNumber || 1) - 1) * pageSize;

export const stateOf = (holders) => (holders === CACHED ? "cached" : ["free", "owned"][holders] ?? "shared");

export const describe = (block, holders) =>
  `Block ${block}: ${stateOf(holders)}${holders > 1 ? ` by ${holders} sequences` : ""}`;

export function drawMap(pool) {
  for (const name of FIGURES) setText(byId(name), number(pool[name]));
  setText(byId("rate"), number(tokensPerSecond(pool)));
  drawCells(pool);
  const range = `Blocks ${number(pool.first_block)} to ${number(pool.first_block + pool.cells.length - 1)}`;
  setText(byId("range"), `${range} of ${number(pool.num_blocks)}`);
  const counts = STATES.map((state) => [state, pool.cells.filter((holders) => stateOf(holders) === state).length]);
  map.ariaLabel = `${range}: ${counts.map(([state, count]) => `${count} ${state}`).join(", ")}`;
  turnPage(pool);
}

export function explainPool(pool, server) {
  const block = `A square is a block: the keys and values of ${counted(pool.block_size, "token")}.`;
  setText(byId("pool-note"), server.prefix_caching ? block : `${block} This server does not cache prefixes.`);
}

function tokensPerSecond({ time, new_tokens }) {
  // A restarted server counts from zero again.
  recent = recent.filter((old) => old.time < time && old.time >= time - RATE_SECONDS && old.new_tokens <= new_tokens);
  const [oldest] = recent;
  recent.push({ time, new_tokens });
  return oldest ? (new_tokens - oldest.new_tokens) / (time - oldest.time) : 0;
}

function drawCells({ cells, first_block }) {
  if (map.children.length !== cells.length) map.replaceChildren(...cells.map(() => element("span", "")));
  cells.forEach((holders, index) => {
    const [cell, title] = [map.children[index], describe(first_block + index, holders)];
    if (cell.title === title) return;
    cell.title = title;
    cell.className = `block ${stateOf(holders)}`;
    cell.textContent = holders > 99 ? "+" : holders > 1 ? holders : "";
  });
}

// Sets the page that the next reading will ask for.
function turnPage(pool) {
  pageSize = pool.max_cells;
  const [page, numPages] = [byId("page"), Math.ceil(pool.num_blocks / pageSize)];
  page.max = numPages;
  byId("pager").hidden = numPages <= 1;
  const table = pool.requests[0]?.tables[0];
  if (byId("follow").checked && table?.length) page.value = 1 + Math.floor(table[table.length >> 1] / pageSize);
  else if (page.valueAsNumber > numPages) page.value = numPages;
}

byId("page").addEventListener("input", ({ target }) => {
  byId("follow").checked = false;
  if (target.value && !target.validity.valid) {
    target.value = Math.max(1, Math.min(Math.floor(target.valueAsNumber), target.max));
  }
});
