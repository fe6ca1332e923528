// The messages on the screen.

import { byId, counted, element } from "./dom.js";

const LONG_MESSAGE = 280;
const log = byId("log");

export function showPrompt(text) {
  const summary = element("summary", "", `${text.slice(0, 48).trimEnd()}… (${counted(text.length, "character")})`);
  const body = text.length > LONG_MESSAGE ? element("details", "", summary, textBox(text)) : textBox(text);
  log.append(turn("user", "You", body));
  log.scrollTop = log.scrollHeight;
}

export class Reply {
  constructor(numBeams) {
    this.boxes = Array.from({ length: numBeams }, () => textBox());
    this.footer = element("p", "note", numBeams > 1 ? "Searching. Beams arrive when the search ends." : "Waiting");
    const list = () => element("ol", "beams", ...this.boxes.map((box) => element("li", "", box)));
    const body = numBeams > 1 ? list() : this.boxes[0];
    this.node = turn("assistant", "Model", body, this.footer);
    this.node.ariaBusy = "true"; // A screen reader then reads the whole reply, and not each token.
    keepingScroll(() => log.append(this.node));
  }

  get text() {
    return this.boxes[0].textContent;
  }

  add(index, text) {
    keepingScroll(() => {
      this.boxes[index].firstChild.appendData(text);
      this.boxes[index].classList.toggle("has-text", this.boxes[index].firstChild.length > 0);
      this.footer.textContent = "Writing";
    });
  }

  end(notes, error) {
    keepingScroll(() => {
      this.footer.textContent = notes.filter(Boolean).join(" · ");
      if (error) this.node.append(element("p", "error", error));
    });
    this.node.ariaBusy = "false";
  }
}

function textBox(text = "") {
  return Object.assign(element("p", "text", new Text(text)), { dir: "auto" });
}

function turn(role, speaker, ...parts) {
  return element("article", role, element("h3", "unseen", speaker), ...parts);
}

// The log follows new text, unless the reader has scrolled up.
function keepingScroll(change) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 32;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}
