// The conversation: sending, stopping and the two examples.

import { Refusal, stream } from "./api.js";
import { byId, counted, number } from "./dom.js";
import { beamPrompt, longPrompt } from "./examples.js";
import { readSettings, requestFor } from "./settings.js";
import { Reply, showPrompt } from "./transcript.js";

const LOST = "The connection to the server was lost. Send the message again when it is back.";
const message = byId("message");
let history = [];
let running = null; // The `AbortController` of what is being sent.

// Shows the exchange. Returns the reply's text, and whether it came to its end.
async function ask(text, earlier, settings) {
  showPrompt(text);
  const reply = new Reply(settings.beams);
  const [route, body] = requestFor([...earlier, { role: "user", content: text }], settings);
  const { signal } = running;
  const start = performance.now();
  let firstToken, usage, isCut;
  try {
    for await (const chunk of stream(route, body, signal)) {
      usage = chunk.usage ?? usage;
      for (const choice of chunk.choices) {
        const added = choice.delta?.content ?? choice.text ?? "";
        if (!added && !choice.finish_reason) continue; // A stream opens with an empty chunk, before any token.
        firstToken ??= performance.now();
        isCut ||= choice.finish_reason === "length";
        reply.add(choice.index, added);
      }
    }
  } catch (error) {
    if (signal.aborted) reply.end(["Stopped"]);
    else reply.end([], error instanceof Refusal ? error.message : LOST);
    return { answer: signal.aborted ? reply.text : "", isWhole: false };
  }
  reply.end([
    settings.adapter && `adapter ${settings.adapter}`,
    `${counted(usage.prompt_tokens, "token")} in, ${number(usage.completion_tokens)} out`,
    settings.beams > 1 ? `${settings.beams} beams, best first` : `first token after ${number(firstToken - start)} ms`,
    isCut && "at the limit",
  ]);
  return { answer: reply.text, isWhole: true };
}

async function converse(settings) {
  const text = message.value;
  message.value = "";
  const { answer, isWhole } = await ask(text, history, settings);
  if (answer || isWhole) history.push({ role: "user", content: text }, { role: "assistant", content: answer });
  else message.value ||= text;
}

// The examples stay out of the conversation, and are short so that the map is soon complete.
async function tryBeams(settings) {
  await ask(beamPrompt(), [], { ...shortened(settings, 48), beams: 4 });
}

async function tryTwice(settings) {
  const [text, own] = [longPrompt(), { ...shortened(settings, 32), beams: 1 }];
  if ((await ask(text, [], own)).isWhole) await ask(text, [], own);
}

function shortened(settings, limit) {
  return { ...settings, maxTokens: Math.min(settings.maxTokens ?? limit, limit) };
}

async function run(job) {
  const settings = !running && readSettings();
  if (!settings) return;
  setRunning(new AbortController());
  try {
    await job(settings);
  } finally {
    setRunning(null);
  }
}

// A button with `disabled` would lose the keyboard's focus, so they only say that they are.
function setRunning(controller) {
  running = controller;
  byId("stop").ariaDisabled = String(!running);
  for (const button of document.querySelectorAll("[data-idle-only]")) button.ariaDisabled = String(Boolean(running));
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (message.value.trim()) run(converse);
});
message.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
});
document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
byId("stop").addEventListener("click", () => running?.abort());
byId("try-beams").addEventListener("click", () => run(tryBeams));
byId("try-twice").addEventListener("click", () => run(tryTwice));
byId("new-chat").addEventListener("click", () => {
  if (running) return;
  history = [];
  byId("log").replaceChildren();
  message.focus();
});
