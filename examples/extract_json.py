"""A batch of chats, each answered in JSON that fits a schema."""

import json

from tokentiming import Engine

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "weather": {"enum": ["rain", "snow", "sun"]},
    },
    "required": ["city", "weather"],
    "additionalProperties": False,
}
NOTES = ["It snowed all night in Oslo.", "Lima had sun from morning to evening."]

engine = Engine("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
chats = [
    [{"role": "user", "content": f"{note}\nGive the city and its weather as JSON."}]
    for note in NOTES
]
for result in engine.generate_batch(chats, json_schema=SCHEMA):
    print(json.loads(result.text))
