"""Sampling between training steps, from the very weights that are trained. Usage: python rollouts.py [MODEL]

The toy reward favours capital letters. There is no copy of the weights to update, and the cache's memory is given back
before each backward pass.
"""

import sys

import torch

from hf_paged import AutoModelForCausalLM, AutoTokenizer, Request

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="auto")
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
prompt = tokenizer("My favourite place is").input_ids

for step in range(3):
    request = Request(prompt, tokenizer=tokenizer, seed=step, do_sample=True, num_return_sequences=4, max_new_tokens=12)
    rollouts = model.engine.generate([request])[0].outputs
    rewards = [sum(map(str.isupper, rollout.text)) / len(rollout.token_ids) for rollout in rollouts]
    baseline = sum(rewards) / len(rewards)

    # REINFORCE. Outside generation the model is stock, so this is an ordinary forward and backward pass.
    for rollout, reward in zip(rollouts, rewards, strict=True):
        input_ids = torch.tensor([prompt + rollout.token_ids], device=model.device)
        labels = torch.tensor([[-100] * len(prompt) + rollout.token_ids], device=model.device)
        ((reward - baseline) * model(input_ids, labels=labels).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: mean reward {baseline:.2f}, {rollouts[0].text!r}")
