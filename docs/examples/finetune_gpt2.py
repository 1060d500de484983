"""Fine-tune distilgpt2 at ZeRO stage 3. Only the import differs from a script for DeepSpeed."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as deepspeed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the Python language reference)")
parser.add_argument("--steps", type=int, default=50, help="optimizer steps")
parser.add_argument("--tokens", type=int, default=128, help="per sequence")
parser.add_argument("--no-dropout", action="store_true", help="for losses that can be compared between runs")
parser.add_argument("--save", type=Path, help="a folder for from_pretrained")
parser.add_argument("--local_rank", type=int, default=-1, help="set by the launcher")
args = deepspeed.add_config_arguments(parser).parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.int64)
if len(tokens) < args.tokens:
    parser.error(f"the text has only {len(tokens)} tokens; give a longer one, or lower --tokens")
sequences = tokens.unfold(0, args.tokens, 1)

model = AutoModelForCausalLM.from_pretrained(args.model, use_cache=False)
engine, _, _, _ = deepspeed.initialize(args=args, model=model, model_parameters=model.parameters())
engine.train(not args.no_dropout)

# Every rank draws the same global batch, and takes its own share of it.
draws = torch.Generator().manual_seed(0)
shape = (engine.gradient_accumulation_steps(), engine.world_size, engine.train_micro_batch_size_per_gpu())
for step in range(1, args.steps + 1):
    mean_loss = torch.zeros((), device=engine.device)
    for chosen in torch.randint(len(sequences), shape, generator=draws)[:, engine.global_rank]:
        batch = sequences[chosen].to(engine.device)
        loss = engine(input_ids=batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        mean_loss += loss.detach() / (shape[0] * shape[1])
    torch.distributed.all_reduce(mean_loss)
    if engine.global_rank == 0:
        print(f"step {step} loss {mean_loss.item():.4f}", flush=True)

if args.save:
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if engine.global_rank == 0:
            model.config.use_cache = model.generation_config.use_cache = True
            model.save_pretrained(args.save)
            tokenizer.save_pretrained(args.save)
