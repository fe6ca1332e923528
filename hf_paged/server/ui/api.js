// Talking to the server.

const PATIENCE_MS = 15_000;
let authorization = {};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function setKey(key) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  authorization = { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

// Yields the JSON of each server-sent event.
export async function* stream(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error.http_status_code, event.error.message);
      yield event;
    }
  }
  throw new Error("the stream was cut short");
}

async function call(path, options) {
  const response = await fetch(path, { ...options, headers: { ...options.headers, ...authorization } });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({})); // A proxy's error is not JSON.
  throw new Refusal(response.status, body.error ?? `The server answered with status ${response.status}.`);
}
