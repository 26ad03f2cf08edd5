import numpy as np
import pytest

from catsieve.surrogates.smiles.skip_gram import WINDOW, count_pairs, train_skip_gram


def test_pair_weight_falls_with_distance_and_stops_at_sentence_end():
    counts = count_pairs([["a", "b", "c"], ["d"]], ["a", "b", "c", "d"])
    assert counts[0].tolist() == pytest.approx([0, 1, 1 - 1 / WINDOW, 0])
    assert not counts[3].any()
    assert (counts == counts.T).all()


def test_words_that_share_contexts_get_closer_vectors():
    rng = np.random.default_rng(0)
    topics = [[f"{topic}{index}" for index in range(10)] for topic in "ab"]
    sentences = [rng.choice(topics[index % 2], 8).tolist() for index in range(400)]
    words, vectors = train_skip_gram(sentences, 16, seed=0)
    directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    similarities = directions @ directions.T
    topic_names = np.array([word[0] for word in words])
    same_topic = topic_names[:, None] == topic_names
    assert similarities[same_topic].min() > similarities[~same_topic].max()
