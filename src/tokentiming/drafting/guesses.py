"""A tree of draft tokens, in the target's vocabulary."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tokentiming.sampling import Scores

ROOT = -1  # the node of the text's last token


@dataclass(frozen=True)
class Proposal:
    """Selects the ratio test instead of exact-match verification. The node must have no sibling."""

    draft_prob: float
    draft_probs: Scores | None = None  # the full draft distribution; makes the test exact


class Guesses:
    """A draft tree. Nodes are numbered in insertion order, so parents precede their children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.sources: list[str] = []
        self.proposals: dict[int, tuple[int, Proposal]] = {}  # parent -> (token, proposal)
        self._node_by_edge: dict[tuple[int, int], int] = {}

    @classmethod
    def chain(cls, tokens: Iterable[int], proposals: Iterable[Proposal] = ()) -> "Guesses":
        tree, node, proposal_iterator = cls(), ROOT, iter(proposals)
        for token in tokens:
            node = tree.add(token, node, proposal=next(proposal_iterator, None))
        return tree

    def __len__(self) -> int:
        return len(self.tokens)

    def add(
        self,
        token: int,
        parent: int = ROOT,
        source: str = "draft",
        proposal: Proposal | None = None,
    ) -> int:
        """Return the node for `token` under `parent`, and create it if it does not exist."""
        if not ROOT <= parent < len(self):
            raise IndexError(f"There is no node {parent} to use as a parent.")
        node = self._node_by_edge.setdefault((parent, int(token)), len(self))
        if node == len(self):
            self.tokens.append(int(token))
            self.parents.append(parent)
            self.sources.append(source)
            if proposal:
                self.proposals[parent] = token, proposal
        return node

    def get_child(self, parent: int, token: int) -> int | None:
        return self._node_by_edge.get((parent, token))

    def match_path(self, tokens: Iterable[int]) -> list[int]:
        """Return ROOT and the nodes of the path that matches the longest prefix of `tokens`."""
        nodes = [ROOT]
        for token in tokens:
            if (node := self.get_child(nodes[-1], token)) is None:
                break
            nodes.append(node)
        return nodes

    def prune_to_limits(
        self, max_depth: int, max_children: int | None, vocab_size: int
    ) -> "Guesses":
        """Return the subtree within these limits, or `self` if no node exceeds them."""
        pruned, pruned_nodes, child_counts = Guesses(), {ROOT: (ROOT, 0)}, Counter[int]()
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            pruned_parent, depth = pruned_nodes.get(parent, (ROOT, max_depth))
            if (
                depth < max_depth
                and child_counts[parent] != max_children
                and 0 <= token < vocab_size
            ):
                _, proposal = self.proposals.get(parent, (token, None))
                pruned_nodes[node] = (
                    pruned.add(token, pruned_parent, self.sources[node], proposal),
                    depth + 1,
                )
                child_counts[parent] += 1
        return self if len(pruned) == len(self) else pruned
