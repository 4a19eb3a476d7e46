"""Completions that mostly repeat their prompt."""

from difflib import SequenceMatcher

from benchmarks.race import InterleavedComparison

CODE = """def summarize_orders(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    report = []
    for customer, amount in sorted(totals.items()):
        report.append(f"{customer}: {amount * (1 + tax_rate):.2f}")
    return "\\n".join(report)
"""
SETTINGS = """[server]
host = "127.0.0.1"
port = 8080
workers = 4
timeout_seconds = 30
keep_alive = true

[database]
name = "inventory"
user = "reader"
pool_size = 10
retry_delay = 2.5
read_only = false

[logging]
level = "warning"
file = "logs/inventory.log"
rotate_after_days = 14
compress = true

[cache]
enabled = true
max_entries = 5000
eviction = "least_recently_used"
refresh_minutes = 15

[mail]
sender = "Inventory reports"
daily_summary = true
send_at = "06:30"
attach_spreadsheet = false
"""
LETTER = """The reading room will be closed on Tuesday while the heating is repaired. Books that \
are due on that day may be returned until the end of the week without a fee, and the box beside \
the main door will be emptied twice a day as usual.

The talk on old maps of the river valley moves to the town hall, at the same hour. Tickets stay \
valid, and there will be a few more seats than we could offer here. Please use the side entrance, \
which has a ramp and a lift.

We expect to open again on the next morning. If the work takes longer, we will put up a notice at \
the door and write to everyone who has reserved a desk. Thank you for your patience.
"""
EDITS = {
    "Rename the function to order_report. Reply with the code only.": f"```python\n{CODE}```",
    "Repeat this file word for word, but with pool_size = 25.": f"```toml\n{SETTINGS}```",
    "Repeat this notice word for word, but with Friday in the place of Tuesday.": LETTER,
}


def measure_edits(setup):
    """Time three edits with and without the original as `prediction`, against plain decoding."""
    comparison = InterleavedComparison(setup)
    for task, original in EDITS.items():
        configurations = {
            "none": {"method": "none"},
            "no prediction": {},
            "predicted": {"prediction": original},
        }
        comparison.start_streams(
            f"{task}\n\n{original}",
            {name: options | {"max_tokens": 300} for name, options in configurations.items()},
        )
        comparison.finish_streams()
        result = comparison.results["predicted"]
        similarity = SequenceMatcher(None, original, result.text, autojunk=False).ratio()
        print(f"{task} {len(result.token_ids)} tokens, {similarity:.0%} as predicted")
        comparison.print_speedups("none")
