"""A text field as a category.

A text is hashed, so that it has the same codes in every process, with no vocabulary to store. Two
small codes tell many more texts apart than one of twice the size.
"""

import hashlib

from torchlmdp.envs.columns import Label

BUCKETS = 64


def text_codes(text: str) -> tuple[int, int]:
    first, second = hashlib.blake2b(str(text).encode(errors="replace"), digest_size=2).digest()
    return first % BUCKETS, second % BUCKETS


class TextField:
    """Names the values of a field's two codes, in their lists of `labels`, as its texts appear."""

    def __init__(self, *labels: list[Label]) -> None:
        self._labels, self._doubted = labels, False
        self._texts: dict[tuple[int, int], str] = {}

    def note(self, text: str) -> str | None:
        """The first time that the codes fail the texts, the end of a sentence that says so."""
        codes = text_codes(text)
        if self._doubted or self._texts.get(codes) == text:
            return None
        other = self._texts.setdefault(codes, text)
        for index, (own, code) in enumerate(zip(self._labels, codes, strict=True)):
            sharing = [each for key, each in self._texts.items() if key[index] == code]
            own[code] = " or ".join(sorted(sharing))
        most = BUCKETS // 2
        self._doubted = other != text or len(self._texts) > most
        cause = f"takes over {most} values" if other == text else f"is {other!r} and {text!r}"
        remedy = "If it matters, encode it as numbers with an observation wrapper."
        return f"{cause}, which the policy cannot tell apart. {remedy}" if self._doubted else None
