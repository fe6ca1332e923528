// The settings form, and the request that it stands for.

import { byId } from "./dom.js";

const DEFAULT_MAX_TOKENS = 256;

// What `ui/settings` says of the server.
export const server = {};

export function describeServer(settings, models) {
  const isFirst = !server.model_id;
  Object.assign(server, settings);
  if (isFirst) byId("max-tokens").value = Math.min(DEFAULT_MAX_TOKENS, Math.ceil(server.max_total_tokens / 4));
  byId("beams").max = server.max_num_beams;
  const chosen = byId("adapter").value;
  const adapters = models.map((model) => model.id).filter((name) => name !== server.model_id);
  const options = adapters.map((name) => new Option(name, name, false, name === chosen));
  byId("adapter").replaceChildren(new Option(adapters.length ? "Default" : "None", ""), ...options);
}

// The form's values, or null once the browser has pointed at one that is not valid.
export function readSettings() {
  if (!byId("settings").reportValidity()) return null;
  const filled = [...byId("sampling").elements].filter((input) => input.value);
  return {
    adapter: byId("adapter").value,
    maxTokens: byId("max-tokens").valueAsNumber || null,
    beams: byId("beams").valueAsNumber || 1,
    sampling: Object.fromEntries(filled.map((input) => [input.name, input.valueAsNumber])),
  };
}

// Returns the route and the body. A model without a chat template continues the last message.
export function requestFor(messages, { adapter, maxTokens, beams, sampling }) {
  const body = {
    model: adapter || server.model_id,
    max_tokens: maxTokens,
    stream: true,
    stream_options: { include_usage: true },
    ...(beams > 1 ? { use_beam_search: true, n: beams, temperature: 0 } : sampling),
  };
  if (server.has_chat_template) return ["v1/chat/completions", { ...body, messages }];
  return ["v1/completions", { ...body, prompt: messages.at(-1).content }];
}

byId("beams").addEventListener("input", () => (byId("sampling").disabled = byId("beams").valueAsNumber > 1));
