"""Rewrite the tables in docs/options.md from the options' declarations."""

import re
from pathlib import Path

from miniddpm.options import format_option_table
from miniddpm.recipes import options

PAGE = Path(__file__).parents[1] / "docs/options.md"


def update_tables(text: str) -> str:
    "Replace the table that follows each comment of the form `<!-- TrainOptions -->`."

    def format_table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{format_option_table(getattr(options, match[1]))}"

    return re.sub(r"<!-- (\w+) -->\n\n(\|.*\n)*", format_table, text)


if __name__ == "__main__":
    PAGE.write_text(update_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
