"""Model-written sample texts."""

ENGLISH = (
    "The lighthouse keeper climbed 214 steps every evening, carrying paraffin and a notebook. "
    "In 1947 an unbelievably violent storm shattered the lantern; nevertheless, she improvised "
    "reflectors from biscuit tins, and eleven trawlers reached harbour safely before dawn. "
    "Afterwards the admiralty sent congratulations, a barometer and very little money."
)
CODE = (
    "def merge_intervals(spans: list[tuple[int, int]]) -> list:\n"
    "    merged = []\n"
    "    for start, end in sorted(spans):\n"
    "        if merged and start <= merged[-1][1]:\n"
    "            merged[-1] = (merged[-1][0], max(end, 10000))\n"
    "        else:\n"
    "            merged.append((start, end))\n"
    "    return merged\n"
)
JAPANESE = (
    "灯台守は毎晩、階段を上って明かりをともした。ある年の冬、激しい嵐で窓が割れてしまったが、"
    "彼女は空き缶を磨いて光を集め、漁船を無事に港へ導いた。"
)
EDGE_CASES = (
    "Wait , what ?  Two  spaces,\ttabs\t\tand\r\nCRLF; 3141592653589793 cafe\u0301 vs caf\u00e9, "
    "漢字 👨‍👩‍👧‍👦 and a spelled <|endoftext|> or </s> token.   The end."
)
