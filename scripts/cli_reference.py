"""Prints docs/cli.md from each command's `--help` output.

python scripts/cli_reference.py > docs/cli.md
"""

import typer

from tokentiming.cli.main import app


def reference():
    group = typer.main.get_command(app)
    root = group.context_class(group, info_name="tokentiming", terminal_width=100)
    parts = ["# Commands", "`scripts/cli_reference.py` writes this page from each `--help`."]
    parts.append(f"```text\n{root.get_help()}\n```")
    for name, command in group.commands.items():
        context = command.context_class(command, root, name)
        parts += [f"## {name}", f"```text\n{context.get_help()}\n```"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
