"""When the answer will resemble a text that you have, pass that text as `prediction`."""

from tokentiming import Engine

LIST = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday"

engine = Engine("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = "The days of the week are: Monday,"
plain = engine.generate(prompt, max_tokens=12, method="none")
guessed = engine.generate(prompt, max_tokens=12, prediction=LIST, cache_salt="fresh")

print(guessed.text)
print("Same text:", guessed.text == plain.text)
print(f"{guessed.stats.tokens_per_pass:.2f} tokens a pass")
