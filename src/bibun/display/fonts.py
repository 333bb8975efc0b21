"""Finds fonts for titles and labels. matplotlib's own has no Japanese or Chinese, though most systems do."""

from pathlib import Path

from matplotlib import font_manager
from matplotlib.text import Text


def add_fallback_fonts(*texts: Text) -> None:
    """Give each text the installed fonts that have the letters which its own lacks."""
    for text in texts:
        missing = _lacking(font_manager.findfont(text.get_fontproperties()), set(text.get_text()) - {"\n"})
        upright = (each for each in font_manager.fontManager.ttflist if (each.style, each.weight) == ("normal", 400))
        for font in sorted(upright, key=lambda each: each.name) if missing else ():
            # The "Last Resort" font has a placeholder for every letter, and a listed font may have been removed.
            if missing and "Last Resort" not in font.name and Path(font.fname).exists():
                before, missing = missing, _lacking(font.fname, missing)
                if missing != before:
                    text.set_fontfamily([*text.get_fontfamily(), font.name])


def _lacking(file: str, letters: set[str]) -> set[str]:
    own = font_manager.get_font(file).get_charmap()
    return {letter for letter in letters if ord(letter) not in own}
