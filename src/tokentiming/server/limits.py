"""The server's limits, as documented in docs/server.md."""

MAX_CONNECTIONS = 4096
MAX_HEADER_BYTES = 64 << 10
HEADER_TIMEOUT_SECONDS = 10  # from connecting, or from the end of the previous response
WRITE_TIMEOUT_SECONDS = 30  # without progress
MAX_BODY_BYTES = 4 << 20
BODY_SECONDS = 60
# A body up to this size is always read, and is prepared without queueing.
SMALL_BODY_BYTES = 64 << 10
# Total size of all larger bodies whose requests are not yet prepared.
BYTES_IN_FLIGHT = 64 << 20
MAX_CONCURRENT_LARGE_BODIES = 2  # being prepared
MAX_MESSAGES = 4096
MAX_PREDICTION_CHARACTERS = 200_000
# For the tokenization routes, unless the context window is larger.
MAX_COUNTED_TOKENS = 1 << 18
MAX_CHOICES = 16  # n, times the number of prompts
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 64
MAX_TOOLS = 128
DEFAULT_MAX_QUEUE = 128  # choices that are waiting, running or being sent
KEEP_ALIVE_SECONDS = 5  # idle time in a stream
SHUTDOWN_TIMEOUT_SECONDS = 600  # for running requests to finish
