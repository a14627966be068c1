"""Questions that SmolLM2 135M gets mostly right: capitals, and sums."""

import json
from itertools import product

CAPITALS = """
France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Germany:Berlin Russia:Moscow China:Beijing
Egypt:Cairo Greece:Athens Portugal:Lisbon Austria:Vienna Poland:Warsaw Norway:Oslo Sweden:Stockholm
Denmark:Copenhagen Finland:Helsinki Ireland:Dublin Hungary:Budapest Belgium:Brussels Peru:Lima
Cuba:Havana Kenya:Nairobi Thailand:Bangkok Iraq:Baghdad Iran:Tehran Canada:Ottawa Chile:Santiago
Romania:Bucharest Bulgaria:Sofia Serbia:Belgrade
"""


def write_questions(folder):
    capitals = (pair.split(":") for pair in CAPITALS.split())
    asked = {f"The capital of {country} is": city for country, city in capitals}
    asked |= {f"1 + 1 = 2\n{a} + {b} =": f" {a + b}" for a, b in product(range(2, 8), range(2, 7))}
    rows = ({"prompt": prompt, "contains": text, "max_tokens": 3} for prompt, text in asked.items())
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
