"""The tokens that a row's query lists for its penalties, kept up to date a token at a time."""

from array import array

from hf_paged.decoding.sampling_params import SamplingParams
from hf_paged.decoding.token_query import TokenQuery


class SeenTokens:
    """A query lists each token once. A prompt's rows share `in_prompt`, and `listing` has the same tokens."""

    def __init__(self, query: TokenQuery, params: SamplingParams, in_prompt: set[int], listing: "array[int]") -> None:
        self._query = query
        self._in_prompt = in_prompt
        self._places: dict[int, int] = {}  # Of the row's own tokens, in the order in which they first came.
        if params.repetition_penalty != 1:
            query.repetition_penalty, query.penalized = params.repetition_penalty, listing[:]
        if params.frequency_penalty or params.presence_penalty:
            query.frequency_penalty, query.presence_penalty = params.frequency_penalty, params.presence_penalty
            query.counted, query.counts = array("i"), array("i")

    def add(self, token_id: int) -> None:
        query, places = self._query, self._places
        if token_id in places:
            if query.counts is not None:
                query.counts[places[token_id]] += 1
            return
        places[token_id] = len(places)
        if query.penalized is not None and token_id not in self._in_prompt:
            query.penalized.append(token_id)
        if query.counted is not None and query.counts is not None:
            query.counted.append(token_id)
            query.counts.append(1)
