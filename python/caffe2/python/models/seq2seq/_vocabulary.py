"""Numbers for the words of a corpus."""

import collections
from collections.abc import Mapping
from pathlib import Path

PAD_ID, GO_ID, EOS_ID, UNK_ID = range(4)
PAD, GO, EOS, UNK = "<PAD>", "<GO>", "<EOS>", "<UNK>"


def read_sentences(corpus: str) -> list[str]:
    with Path(corpus).open(encoding="utf-8-sig") as lines:
        return list(lines)


def gen_vocab(corpus: str, unk_threshold: int) -> dict[str, int]:
    """Numbers the four special tokens, then each word that occurs more than `unk_threshold` times, as first seen."""
    counts = collections.Counter(word for sentence in read_sentences(corpus) for word in sentence.split())
    frequent = [word for word, count in counts.items() if count > unk_threshold]
    words = dict.fromkeys([PAD, GO, EOS, UNK, *frequent])
    return collections.defaultdict(lambda: UNK_ID, {word: number for number, word in enumerate(words)})


def get_numberized_sentence(sentence: str, vocab: Mapping[str, int]) -> list[int]:
    return [vocab.get(word, UNK_ID) for word in sentence.split()]
