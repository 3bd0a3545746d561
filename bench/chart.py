"""Bar charts side by side, as SVG."""

_LABEL_WIDTH, _PANEL_WIDTH, _MAX_BAR_WIDTH, _TOP_MARGIN, _ROW_HEIGHT = 200, 260, 185, 68, 30


def render_chart(panels: dict[str, dict[str, tuple[float, str]]]) -> str:
    """Render panels that share their rows, each a value and a caption. Row 0 is highlighted."""
    rows = list(next(iter(panels.values())))
    width, height = (
        _LABEL_WIDTH + _PANEL_WIDTH * len(panels),
        _TOP_MARGIN + _ROW_HEIGHT * len(rows) + 10,
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        f' height="{height}" font-family="Helvetica, Arial, sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        _render_text(14, 26, "Relaying 1 kB persistent messages between quorum queues", bold=True),
    ]
    for row, name in enumerate(rows):
        parts.append(_render_text(14, _TOP_MARGIN + _ROW_HEIGHT * row + 15, name, bold=not row))
    for column, (title, bars) in enumerate(panels.items()):
        x, maximum = _LABEL_WIDTH + _PANEL_WIDTH * column, max(bar[0] for bar in bars.values()) or 1
        parts.append(_render_text(x, _TOP_MARGIN - 12, title))
        for row, (value, caption) in enumerate(bars.values()):
            y, length = _TOP_MARGIN + _ROW_HEIGHT * row, round(value / maximum * _MAX_BAR_WIDTH, 1)
            colour = "#a9b2bc" if row else "#1466c8"
            parts.append(f'<rect x="{x}" y="{y}" width="{length}" height="20" fill="{colour}"/>')
            parts.append(_render_text(x + length + 6 * bool(value), y + 15, caption, bold=not row))
    return "\n".join([*parts, "</svg>\n"])


def _render_text(x: float, y: float, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' * bold
    return f'<text x="{x:g}" y="{y:g}" fill="#1f2328"{weight}>{text}</text>'
