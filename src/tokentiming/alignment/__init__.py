"""Maps text between two tokenizers: token bytes, re-encoding, DTW and probability transfer."""
