"""A text field as a category, held in two codes of 64 values.

Two small codes need far fewer indicators than one of 4,096 values. A text's hash chooses its pair
of codes, and the next free pair stands in if another text has that one.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

from torchlmdp.errors import require
from torchlmdp.serialization import Rebuildable

BUCKETS = 64
_PAIRS = BUCKETS**2
_MOST_TEXTS = _PAIRS - 1  # One pair stays free, for texts that a policy has never seen.
_STRIDE = BUCKETS + 1  # It changes both codes, and is odd, so that it reaches every pair.

Codes = tuple[int, int]


class Vocabulary(Rebuildable, kind="vocabulary"):
    """The `texts` of one field, in the order in which they appeared, each with its own codes.

    While it is empty, every text has the codes of its hash.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.restore(texts)

    def _arguments(self) -> dict[str, Any]:
        return {"texts": list(self.codes_of)}

    def restore(self, texts: Iterable[str]) -> None:
        self.codes_of: dict[str, Codes] = {}
        self.text_of: dict[Codes, str] = {}
        for text in texts:
            self.add(text)

    def copy(self) -> "Vocabulary":
        twin = Vocabulary()
        twin.codes_of, twin.text_of = self.codes_of.copy(), self.text_of.copy()
        return twin

    def codes(self, text: str) -> Codes:
        """The text's codes. A new text gets a pair that no known text has."""
        text = str(text)
        if text in self.codes_of:
            return self.codes_of[text]
        first, second = hashlib.blake2b(text.encode(errors="replace"), digest_size=2).digest()
        pair = first % BUCKETS * BUCKETS + second % BUCKETS
        while divmod(pair, BUCKETS) in self.text_of:
            pair = (pair + _STRIDE) % _PAIRS
        return divmod(pair, BUCKETS)

    def add(self, text: str) -> Codes:
        """The text's codes, which it keeps from now on."""
        text, codes = str(text), self.codes(text)
        if text not in self.codes_of:
            require(
                len(self.codes_of) < _MOST_TEXTS,
                f"A text in the observation takes over {_MOST_TEXTS:,} values, such as {text!r}, "
                "which is too many for a category. Drop it, or encode it as numbers, with an "
                "observation wrapper.",
            )
            self.codes_of[text], self.text_of[codes] = codes, text
        return codes

    def label(self, position: int, code: int) -> str:
        """The texts whose first or second code, by `position`, is `code`."""
        return " or ".join(
            sorted(t for t, codes in self.codes_of.items() if codes[position] == code)
        )
