// Connecting, asking for the key, and reading the pool for as long as someone looks.

import { get, setKey } from "./api.js";
import "./chat.js";
import { byId, setText } from "./dom.js";
import { drawMap, explainPool, firstBlock } from "./map.js";
import { describeServer, server } from "./settings.js";
import { drawTables } from "./tables.js";

const POLL_MS = 200;
const RETRY_MS = 1000;
const main = document.querySelector("main");
const keyForm = byId("key-form");
let isConnected = false;
let isPaused = false;

async function watch() {
  for (;;) {
    try {
      if (!document.hidden && !isPaused) await refresh();
      await sleep(POLL_MS);
    } catch (error) {
      console.warn(error);
      isConnected = false; // What comes back may be another server, with another model.
      if (error.status === 401) await askForKey();
      else await showLost();
    }
  }
}

async function refresh() {
  if (!isConnected) describeServer(await get("ui/settings"), (await get("v1/models")).data);
  const pool = await get(`ui/pool?first_block=${firstBlock()}`);
  if (isPaused) return;
  explainPool(pool, server);
  drawMap(pool);
  drawTables(pool);
  showConnection("live", "Live");
  if (!isConnected) showMain();
  isConnected = true;
}

function showMain() {
  setText(byId("model"), server.model_id);
  byId("message").placeholder = server.has_chat_template ? "Write a message" : "Write a text for the model to continue";
  if (!main.hidden) return;
  [main.hidden, keyForm.hidden] = [false, true];
  byId("message").focus();
}

async function showLost() {
  showConnection("lost", "The server does not answer. Trying again.");
  await sleep(RETRY_MS);
}

async function askForKey() {
  showConnection("locked", "Needs a key");
  setText(byId("key-error"), keyForm.hidden ? "" : "That is not this server's key.");
  [main.hidden, keyForm.hidden] = [true, false];
  byId("key").focus();
  await new Promise((resolve) => keyForm.addEventListener("submit", resolve, { once: true }));
  setKey(byId("key").value.trim());
  byId("key").value = "";
  setText(byId("key-error"), "");
}

function showConnection(state, text) {
  document.body.dataset.connection = state;
  setText(byId("connection"), text);
}

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

keyForm.addEventListener("submit", (event) => event.preventDefault());
byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  setText(byId("pause"), isPaused ? "Resume" : "Pause");
  if (isPaused) showConnection("paused", "Paused");
});
watch();
