"""A schema, a pattern and a list of choices in one batch. Usage: python structured.py [MODEL]"""

import sys

from pydantic import BaseModel, Field

from hf_paged import AutoModelForCausalLM, AutoTokenizer, Request


class City(BaseModel):
    name: str = Field(max_length=20)
    country: str = Field(max_length=20)
    is_capital: bool


name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", device_map="auto")


def ask(question, **constraint):
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    return Request(prompt.input_ids, tokenizer=tokenizer, max_new_tokens=300, **constraint)


requests = [
    ask("Describe Paris, the capital of France, in JSON.", json_schema=City),
    ask("In which year did people first walk on the Moon?", regex="[0-9]{4}"),
    ask("Is 'What a wonderful film' positive or negative?", choices=["positive", "negative"], num_beams=2),
]
city, year, mood = (result.outputs[0] for result in model.engine.generate(requests))
if city.finish_reason == "eos_token":  # Any other reason means that it was cut short.
    print(repr(City.model_validate_json(city.text)))
print(year.text, mood.text)
