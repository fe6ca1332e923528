"""The layout of the table that tells the pick kernel what each row asks for. See `PickRow` in csrc/cuda/pick.h.

Each row is its `SETTINGS` and then its `EDITS`. After all rows come their lists of ids and their masks.
"""

from struct import Struct

BEST, BEST_WITH_LOGPROB, DRAW = range(3)
SETTINGS = Struct("2i4d")  # mode, top_k, uniform, temperature, top_p, min_p
# The three penalties, newest_row, the start and length of `penalized`, `counted` and `banned`, and the mask's start.
EDITS = Struct("3d8i")
NO_EDITS = EDITS.pack(1.0, 0.0, 0.0, -1, 0, 0, 0, 0, 0, 0, -1)
ROW_WORDS = (SETTINGS.size + EDITS.size) // 4
MAX_VOCAB_SIZE = 1 << 23  # The kernel's sums hold no more.
