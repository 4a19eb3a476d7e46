"""Assistant turns with thinking and tool calls, in each model's own markup."""
