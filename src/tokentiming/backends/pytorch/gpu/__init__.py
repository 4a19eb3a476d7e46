"""Forward passes with static shapes and addresses, replayed as CUDA graphs."""
