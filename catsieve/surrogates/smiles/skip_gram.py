"""Word vectors from the skip-gram model with negative sampling.

A chemical vocabulary is small, so the loss is its expectation over all word pairs, and nothing is sampled.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

WINDOW = 10  # words on each side
NEGATIVE_COUNT = 5  # noise words for each observed pair
NOISE_EXPONENT = 0.75  # on the word frequencies, for the noise distribution
SUBSAMPLING_THRESHOLD = 1e-3  # words of a higher frequency are down-weighted
STEP_COUNT = 100
LEARNING_RATE = 0.01
# In pair counts. With Adam's default, a word that is seen once would get as long a vector as a common one.
ADAM_EPSILON = 1.0


def train_skip_gram(
    sentences: Sequence[Sequence[str]], dimension_count: int, seed: int
) -> tuple[list[str], np.ndarray]:
    """Return the words, most frequent first, and their vectors of shape (words, `dimension_count`).

    `seed` fixes the initial vectors.
    """
    word_counts = Counter(word for sentence in sentences for word in sentence)
    words = [word for word, _ in word_counts.most_common()]
    frequencies = np.array([word_counts[word] for word in words]) / word_counts.total()

    ratios = SUBSAMPLING_THRESHOLD / frequencies
    keep_probabilities = np.minimum(np.sqrt(ratios) + ratios, 1)
    positive = count_pairs(sentences, words) * np.outer(keep_probabilities, keep_probabilities)
    noise = frequencies**NOISE_EXPONENT
    negative = NEGATIVE_COUNT * np.outer(positive.sum(axis=1), noise / noise.sum())
    positive_weights = torch.tensor(positive, dtype=torch.float32)
    total_weights = torch.tensor(positive + negative, dtype=torch.float32)

    generator = torch.Generator().manual_seed(seed)
    vectors = (2 * torch.rand(len(words), dimension_count, generator=generator) - 1) / dimension_count
    contexts = torch.zeros_like(vectors)
    optimizer = torch.optim.Adam([vectors, contexts], lr=LEARNING_RATE, eps=ADAM_EPSILON)
    for _ in range(STEP_COUNT):
        # The gradient of the weighted logistic loss by the scores.
        score_gradient = total_weights * torch.sigmoid(vectors @ contexts.T) - positive_weights
        vectors.grad = score_gradient @ contexts
        contexts.grad = score_gradient.T @ vectors
        optimizer.step()
    return words, vectors.numpy()


def count_pairs(sentences: Sequence[Sequence[str]], words: Sequence[str]) -> np.ndarray:
    """Return symmetric (words, words) co-occurrence counts, whose weight falls linearly with distance."""
    indices = {word: index for index, word in enumerate(words)}
    tokens = np.array([indices[word] for sentence in sentences for word in sentence])
    sentence_indices = np.repeat(np.arange(len(sentences)), [len(sentence) for sentence in sentences])
    counts = np.zeros((len(words), len(words)))
    for distance in range(1, WINDOW + 1):
        same_sentence = sentence_indices[distance:] == sentence_indices[:-distance]
        pairs = tokens[:-distance][same_sentence], tokens[distance:][same_sentence]
        np.add.at(counts, pairs, 1 - (distance - 1) / WINDOW)
    return counts + counts.T
