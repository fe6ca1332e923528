// The prompts of the two example buttons.

import { server } from "./settings.js";

const STORY = [
  "The lighthouse on Gull Rock was built in 1871, after three ships were lost there in one winter.",
  "Its tower is made of grey granite, and a spiral stair of 142 steps leads to the lamp.",
  "The first keepers carried oil up those steps twice a night, and wound the clockwork every four hours.",
  "They kept goats and hens on the rock, and grew potatoes in soil that was brought over by boat.",
  "Supplies came on the first Monday of each month, if the sea allowed it.",
  "In the great storm of 1903 a wave broke the lantern's glass, and the keepers held up lamps by hand until dawn.",
  "A foghorn was added in 1910, and people on the mainland said that it frightened their cows.",
  "Electricity arrived in 1952, through a cable that was laid along the sea bed.",
  "The last keeper left in 1988, and since then the light has run by itself.",
  "It flashes twice every fifteen seconds, and on a clear night it can be seen from twenty miles away.",
  "Today the cottages are let to birdwatchers, who come in May to count the puffins.",
];

export function beamPrompt() {
  return `${story(2)} Write one sentence about it for a postcard.`;
}

// It starts with a new number every time, so that its first sending finds little in the cache.
export function longPrompt() {
  const [serial] = crypto.getRandomValues(new Uint32Array(1));
  return `Note ${serial}. ${story(STORY.length)} When was the lighthouse built?`;
}

// Up to that many sentences, as far as they fit the server's limits even at a token for each character.
function story(numSentences) {
  const room = Math.min(server.max_input_tokens, server.max_total_tokens * 0.75) - 100;
  const sentences = STORY.slice(0, numSentences);
  while (sentences.length > 1 && sentences.join(" ").length > room) sentences.pop();
  return sentences.join(" ");
}
