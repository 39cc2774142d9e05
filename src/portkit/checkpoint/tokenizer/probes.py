"""Test strings that reveal differences between tokenizers."""

import random
import re
from collections.abc import Iterable, Sequence

PROBES = (
    "The quick brown fox jumps over the lazy dog.",
    "I've said they're sure it's fine, but HE'LL say WE'D wait; don't, I'M not. 'Tis o'clock.",
    "Numbers: 1 12 123 1234 12345 123456 1234567 3.14159 1,000,000 0x1F 1e-5 2026-12-25 v2.10.3 ½ ² ٣٤٥٦ ４５６",
    "Spaces:  two   three    four        eight" + " " * 33 + "many\tand\t\ttabs \t mixed",
    "Lines\nbreak\n\ntwice\n\n\nthrice \n after a space\r\nand Windows\r\n\r\n    indented\n\tand tabbed",
    "def mean(values: list[float]) -> float:\n    return sum(values) / len(values)  # no check for []",
    'if (x <= 10 && y != "z") { printf("%d\\n", a[i++]); } /* C */ // path/to/file.c\n/usr/bin',
    '<a href="https://example.org/?q=a+b&r=%20">link</a> {"key": [1, 2.5, null]} $5 #tag @name ~/dir',
    "camelCase PascalCase snake_case SCREAMING_CASE kebab-case XMLHttpRequest iPhone McDonald's",
    "Wait... what?! -- (yes) [no] {maybe} «so» “quoted” ‘single’ — dash – en ====== !!!!!! ??????",
    "Größere Äpfel, déjà vu, l'été à Zürich, ¿mañana?, Łódź, İstanbul, ærø, Tiếng Việt",
    "Съешь ещё этих мягких булок. Україна. Ελληνικά γράμματα.",
    "我想在北京工作1314天。今天天气很好，对吗？",
    "東京タワーへ行きました。カタカナとひらがな。",
    "한국어 문장을 나누어 봅니다.",
    "مرحبا بالعالم، كيف الحال؟ שלום עולם",
    "नमस्ते दुनिया, यह एक परीक्षा है। வணக்கம் உலகம் বাংলা",
    "สวัสดีชาวโลก ភាសាខ្មែរ ქართული Հայերեն አማርኛ",
    "Emoji 🚀 🦙🦙 ✅ 👩\u200d💻 👍🏽 🇳🇴 ❤\ufe0f and math ∑ ≤ ∞ → 𝔘",
    "Combining: e\u0301 a\u0308 n\u0303, no-break\u00a0space, thin\u2009space, wide\u3000space, zero\u200bwidth",
    "Case across scripts: éÉ straßeÜber приветМир ΑΒγΔ",
)
WORD = re.compile(r"▁?[^\W_]+")
MOST_PIECES = 8192
EDGES = " starts with a space, ends with spaces  "

FRAGMENTS = (
    *"abzAZsStdmM019 '.,!?-_/\\(){}<>|$+=^~`#\n\r\t", "  ", "    ", "\n\n", "\r\n", "'s", "'RE", "'ll", "the", "Word",
    "123", "45678", "é", "É", "ß", "я", "Ж", "中", "文", "カ", "ひ", "한", "ع", "٣", "न", "ि", "\u0301",
    "²", "。", "，", "…", "🚀", "\u200d", "\u00a0", "\u3000", "€", "Ａ", "ǅ", "ʰ",
)  # fmt: skip


def random_texts(seed: int, count: int, extra: Iterable[str] = ()) -> list[str]:
    generator, fragments = random.Random(seed), [*FRAGMENTS, *extra]
    return ["".join(generator.choices(fragments, k=generator.randint(1, 16))) for _ in range(count)]


def spelled_pieces(pieces: Sequence[str]) -> str:
    """Return a text with a line for each of a vocabulary's pieces, or for an even sample and the last ones.

    The last are where a vocabulary that was extended has its new pieces.
    """
    words = [piece.replace("▁", " ") for piece in pieces if WORD.fullmatch(piece)]
    earlier, last = words[:-MOST_PIECES], words[-MOST_PIECES:]
    return "\n".join(["Pieces:", *earlier[:: 1 + len(earlier) // MOST_PIECES], *last])
