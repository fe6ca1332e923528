from array import array

from hf_paged.decoding.ngram_drafter import NGramDrafter
from hf_paged.decoding.strategy import OutputRow


def drafted(drafter, tokens, limit=3, min_chance=0.0):
    return [guess.token_id for guess in drafter.draft(tokens, limit, min_chance)]


def test_the_longest_match_decides_and_chances_fall_along_the_draft():
    tokens = array("i", [1, 2, 3, 4, 5, 6, 9, 3, 7, 8, 2, 3])
    guesses = NGramDrafter([]).draft(tokens, 3, 0.0)
    assert [guess.token_id for guess in guesses] == [4, 5, 6]
    assert 1 > guesses[0].chance > guesses[1].chance > guesses[2].chance
    assert drafted(NGramDrafter([]), tokens, min_chance=guesses[1].chance) == [4, 5]
    assert drafted(NGramDrafter([]), array("i", [1, 2, 3])) == []


def test_another_sample_is_read_as_it_grows():
    own, other = array("i", [1, 2, 3]), OutputRow(array("i", [1, 2, 3, 4]), 2)
    drafter = NGramDrafter([other, OutputRow(own, 2)])
    assert drafted(drafter, own) == [4]
    other.tokens.extend([5, 6])
    assert drafted(drafter, own) == [4, 5, 6]


def test_it_stops_where_guesses_fail_and_starts_again_where_they_would_be_right():
    tokens, drafter = array("i", [0, 100, 0]), NGramDrafter([])

    def follow(token_ids):
        for token_id in token_ids:
            tokens.append(token_id)
            draft = drafted(drafter, tokens, limit=1, min_chance=0.1)
        return draft

    assert drafted(drafter, tokens, limit=1, min_chance=0.1) == [100]
    assert follow(token_id for number in range(101, 130) for token_id in (number, 0)) == []
    # Each of these is followed by the same token as before, after another token than before.
    follow(token_id for number in range(200, 210) for token_id in (number, number + 100))
    assert follow([token_id for number in range(209, 200, -1) for token_id in (number, number + 100)] + [200]) == [300]


def test_a_long_prompt_is_read_over_several_steps_from_its_end():
    tokens, drafter = array("i", [*range(1000), 5]), NGramDrafter([])
    assert [drafted(drafter, tokens) for _ in range(4)] == [[], [], [], [6, 7, 8]]
