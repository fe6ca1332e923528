// The latest requests' block tables, drawn so that a block which several rows share is one tall box.

import { byId, counted, element, number } from "./dom.js";
import { describe, stateOf } from "./map.js";

const STATUS_NAMES = { aborted: "stopped" };
let drawn = new Map(); // Each request's item, by its JSON.

export function drawTables({ requests, block_size }) {
  const items = new Map();
  for (const request of requests) {
    const key = JSON.stringify(request);
    items.set(key, drawn.get(key) ?? item(request, block_size));
  }
  drawn = items;
  const [list, wanted] = [byId("requests"), [...items.values()]];
  for (const old of [...list.children]) if (!wanted.includes(old)) old.remove();
  wanted.forEach((node, index) => node.isConnected || list.insertBefore(node, list.children[index] ?? null));
}

function item(request, blockSize) {
  const { status, prompt_tokens, new_tokens } = request;
  const heading = element(
    "p",
    "row",
    element("b", "", `Request ${request.number}`),
    element("span", `status ${status}`, STATUS_NAMES[status] ?? status),
    element("span", "note", `${number(prompt_tokens)} in, ${number(new_tokens)} out`),
    element("span", "", lesson(request)),
  );
  return element("li", "", heading, table(request, blockSize));
}

function lesson({ tables, first_column, num_sequences, hit_tokens }) {
  const parts = [];
  if (tables.length > 1) {
    const blocks = tables.flat();
    const subject = first_column || tables.length < num_sequences ? "As far as shown, " : "";
    const held = counted(new Set(blocks).size, "block");
    parts.push(`${subject}${tables.length} sequences in ${held}, not ${blocks.length}.`);
  }
  if (hit_tokens) parts.push(`The cache had ${number(hit_tokens)} prompt tokens.`);
  else if (hit_tokens === 0 && !parts.length) parts.push("The whole prompt was new.");
  return parts.join(" ");
}

function table({ tables, holders, first_column, hit_tokens }, blockSize) {
  // Sorting puts the rows that share a past next to each other.
  const rows = tables.map((blocks, index) => ({ blocks, holders: holders[index] }));
  rows.sort((a, b) => a.blocks.map((block, column) => block - b.blocks[column]).find(Boolean) ?? 0);
  const columns = Array.from({ length: Math.max(0, ...tables.map((blocks) => blocks.length)) }, (_, index) =>
    column(rows, index, (first_column + index) * blockSize < hit_tokens),
  );
  const skipped = first_column ? [element("span", "note skipped", `${number(first_column)} more …`)] : [];
  const made = element("div", "table", ...skipped, ...columns);
  made.role = "img";
  made.ariaLabel = rows.map(({ blocks }, index) => `Sequence ${index + 1}: blocks ${blocks.join(", ")}.`).join(" ");
  return made;
}

function column(rows, index, wasFound) {
  const made = element("div", "column");
  rows.forEach(({ blocks, holders }, row) => {
    const [block, count] = [blocks[index], holders[index]];
    if (block === undefined) return;
    if (block !== rows[row - 1]?.blocks[index]) {
      const state = wasFound && count === 1 ? "cached" : stateOf(count);
      const box = element("span", `block ${state}`, element("i", "", block));
      if (count > 1) box.append(element("small", "", `×${count}`));
      box.title = describe(block, count) + (wasFound ? ", found in the cache" : "");
      box.style.gridRowStart = row + 1;
      made.append(box);
    }
    made.lastChild.style.gridRowEnd = row + 2;
  });
  return made;
}
