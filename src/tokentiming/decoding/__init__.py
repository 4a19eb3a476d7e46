"""The batched decoding loop: scheduling, verification, sampling, constraints and stopping."""
