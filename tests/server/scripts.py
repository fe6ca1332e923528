"""Making the server's model say a given text, in given tokens, unless a grammar forbids it."""

from hf_paged.server.translation import Translator


def play(monkeypatch, tokenizer, *texts):
    """Each request says the next of the texts, and all later ones say the last."""
    scripts, processors = [tokenizer.encode(text, add_special_tokens=False) for text in texts], Translator._processors

    def with_script(self, options):
        script, lengths = scripts.pop(0) if scripts[1:] else scripts[0], []

        def say(input_ids, scores):
            lengths.append(input_ids.shape[1])
            scores[:, script[min(lengths[-1] - lengths[0], len(script) - 1)]] += 100
            return scores

        return [*processors(self, options), say]

    monkeypatch.setattr(Translator, "_processors", with_script)
