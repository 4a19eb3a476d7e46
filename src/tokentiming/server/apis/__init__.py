"""Each API's request bodies and replies. Chat APIs only convert to and from `tokentiming.chat`."""
