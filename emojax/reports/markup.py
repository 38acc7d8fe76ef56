"""Renders tables as plain text, Markdown and LaTeX, escaping all user-provided text."""

import re
from collections.abc import Sequence

from emojax.reports.tables import ReportRow, ReportTable
from emojax.scoring.formatting import align_columns

_UNPRINTABLE = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]>|$&~#]|<(?! )")
_LATEX_SPECIAL = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # After \\, these would be read as its options.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)
_LATEX_LIGATURE = re.compile(r"([-',])(?=\1)")
LATEX_PREAMBLE = r"""% Needs \usepackage{booktabs,tabularx}.
% Names in other scripts than Latin need XeLaTeX or LuaLaTeX, and a font that has them.
"""


def replace_unprintable(text: str) -> str:
    """Replaces control characters, lone surrogates and bidirectional overrides with U+FFFD."""
    return _UNPRINTABLE.sub("\ufffd", text)


def render_plain_text(table: ReportTable) -> str:
    """For a terminal. The title heads the first column, and the protocol is omitted."""
    grid = align_columns([(table.title, *table.header[1:]), *(row.cells for row in table.rows)])
    return replace_unprintable("\n".join([grid, *table.notes]))


def render_markdown(table: ReportTable) -> str:
    blocks = [f"### {_escape_markdown(table.title)}"]
    for protocol, rows in table.group_rows():
        blocks += [f"Protocol: {_escape_markdown(protocol)}", _render_markdown_grid(table.header, rows)]
    # A note that starts with a list marker must not become a list.
    notes = [re.sub(r"^(\d*)([-+.)=])", r"\1\\\2", _escape_markdown(note)) for note in table.notes]
    return "\n\n".join([*blocks, *notes]) + "\n"


def _render_markdown_grid(header: Sequence[str], rows: Sequence[ReportRow]) -> str:
    """Pads the cells, so that the table is also legible in a terminal."""
    texts = [header, *(("- " * row.is_indented + row.cells[0], *row.cells[1:]) for row in rows)]
    cells = [[_escape_markdown(text) for text in row] for row in texts]
    name_width, *widths = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    lines = [[name.ljust(name_width), *map(str.rjust, values, widths)] for name, *values in cells]
    lines.insert(1, ["-" * name_width, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render_latex(tables: Sequence[ReportTable]) -> str:
    return LATEX_PREAMBLE + "\n".join(_render_latex_table(table) for table in tables if table.rows)


def _render_latex_table(table: ReportTable) -> str:
    column_count, body = len(table.header), []
    for protocol, rows in table.group_rows():
        text = _escape_latex(protocol)
        body += [r"\midrule", rf"\multicolumn{{{column_count}}}{{@{{}}p{{\linewidth}}@{{}}}}{{\itshape {text}}} \\"]
        body += [r"\hspace*{1em}" * row.is_indented + _render_latex_row(row.cells) for row in rows]
    column_spec = r"@{}>{\raggedright\arraybackslash}X" + "r" * (column_count - 1) + "@{}"
    return "\n".join(
        [
            r"\begin{table*}",
            rf"\caption{{{_escape_latex(table.title)}}}",
            r"\scriptsize" if column_count > 6 else r"\footnotesize",
            r"\smallskip\setlength{\tabcolsep}{3pt}",
            rf"\begin{{tabularx}}{{\linewidth}}{{{column_spec}}}",
            r"\toprule",
            _render_latex_row(table.header),
            *body,
            r"\bottomrule",
            r"\end{tabularx}",
            *(rf"\par\smallskip {_escape_latex(note)}" for note in table.notes),
            "\\end{table*}\n",
        ]
    )


def _render_latex_row(cells: Sequence[str]) -> str:
    name, *values = map(_escape_latex, cells)
    values = [re.sub(r"(?<!\S)-(?=\d)", "$-$", value) for value in values]
    values = [re.sub(r" \$\\pm\$ (\S+)", r"$_{\\pm\1}$", value) for value in values]  # Subscripts save width.
    return " & ".join([name, *values]) + r" \\"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    return _LATEX_LIGATURE.sub(r"\1{}", _collapse_whitespace(text).translate(_LATEX_SPECIAL))


def _collapse_whitespace(text: str) -> str:
    return " ".join(replace_unprintable(text).split())
