"""Mol2Vec, which sums word2vec vectors of a structure's Morgan identifiers, and its reaction classes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from catsieve.structures.reaction_network import ReactionStep
from catsieve.surrogates.smiles.graphs import build_heavy_atom_graph, extend_identifiers
from catsieve.surrogates.smiles.skip_gram import train_skip_gram

DIMENSION_COUNT = 200


@dataclass(frozen=True, eq=False)
class Embedding:
    """A vector for each word, where a word is a Morgan identifier."""

    words: Sequence[str]
    vectors: np.ndarray  # (words, dimensions)

    @classmethod
    def train(cls, corpus: Iterable[str], seed: int = 0) -> Embedding:
        """Train on the distinct SMILES of `corpus`. The result depends only on that set and `seed`."""
        sentences = [build_sentence(smiles) for smiles in sorted(set(corpus))]
        return cls(*train_skip_gram(sentences, DIMENSION_COUNT, seed))

    def embed(self, structures: Iterable[str], radius: int = 1) -> np.ndarray:
        """Return (structures, dimensions) sums of the word vectors up to `radius`, for SMILES `structures`.

        An unknown word takes the mean vector.
        """
        lookup_table = np.vstack([self.vectors, self.vectors.mean(axis=0)]).astype(float)
        sums = []
        for smiles in structures:
            indices = [self._word_indices.get(word, -1) for word in build_sentence(smiles, radius)]
            sums.append(lookup_table[indices].sum(axis=0))
        return np.array(sums)

    def count_unknown_words(self, smiles: str) -> int:
        """Return how many words of `smiles` are not in the vocabulary."""
        return sum(word not in self._word_indices for word in build_sentence(smiles))

    @cached_property
    def _word_indices(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}


def build_sentence(smiles: str, radius: int = 1) -> list[str]:
    """Return the Morgan identifiers of `smiles` up to `radius` (0 or 1), atom by atom."""
    graph = build_heavy_atom_graph(smiles)
    words = [atom.identifier for atom in graph]
    if not radius:
        return words
    return [word for pair in zip(words, extend_identifiers(graph, words), strict=True) for word in pair]


def compute_reaction_vectors(
    embedding: Embedding, steps: Sequence[ReactionStep], radius: int = 1
) -> np.ndarray:
    """Return (steps, dimensions) vectors in `embedding`, up to `radius`: products minus reactant."""
    product_vectors = embedding.embed((".".join(step.products) for step in steps), radius)
    return product_vectors - embedding.embed((step.reactant for step in steps), radius)


def get_reaction_class(step: ReactionStep) -> str:
    """Return the bond and the atom types that `step` changes, such as `C-H: CH3X1 > CH2X1 + HX0`.

    Steps have equal radius-0 vectors exactly when they change the same types, so no clustering is needed.
    """
    reactant_types = Counter(build_sentence(step.reactant, radius=0))
    product_types = Counter(build_sentence(".".join(step.products), radius=0))
    removed = " + ".join(sorted((reactant_types - product_types).elements()))
    added = " + ".join(sorted((product_types - reactant_types).elements()))
    return f"{step.bond}: {removed} > {added}"


def classify_reactions(steps: Sequence[ReactionStep]) -> pd.DataFrame:
    """Return a row for each of `steps`: `reaction_class`, and `pc1` and `pc2` of its radius-0 vector.

    The embedding is trained on the species of `steps`, so the principal components are specific to them.
    """
    if not steps:
        return pd.DataFrame(columns=["reaction_class", "pc1", "pc2"])
    embedding = Embedding.train(species for step in steps for species in (step.reactant, *step.products))
    vectors = compute_reaction_vectors(embedding, steps, radius=0)
    centered = vectors - vectors.mean(axis=0)
    axes = np.linalg.eigh(centered.T @ centered).eigenvectors[:, [-1, -2]]
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])  # an eigenvector's sign is arbitrary
    pc1, pc2 = (centered @ axes).T
    classes = [get_reaction_class(step) for step in steps]
    return pd.DataFrame({"reaction_class": classes, "pc1": pc1, "pc2": pc2})
