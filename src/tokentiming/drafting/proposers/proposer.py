"""The protocol of a source of draft tokens."""

from collections.abc import Sequence
from typing import Protocol

from tokentiming.drafting.guesser import Context, SpeculationCosts, VerificationResult
from tokentiming.drafting.tree_builder import TreeBuilder


class Proposer(Protocol):
    """One instance serves all requests. It keys its state by the scopes of their `Context`."""

    def propose_tokens(self, builders: Sequence[TreeBuilder], costs: SpeculationCosts) -> None:
        """Add a `CandidateSource` to each builder that this proposer has candidates for."""

    def observe_result(self, context: Context, result: VerificationResult) -> None:
        """Called after each forward pass that yields tokens, also if nothing was proposed."""
