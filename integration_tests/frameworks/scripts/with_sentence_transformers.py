"""Train embedders and a reranker. The argument is a JSON list of runs, each a recipe and its training arguments."""

import json
import sys

import datasets
import transformers
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.cross_encoder import CrossEncoder, CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import losses

LOSSES = {
    "ranking": losses.MultipleNegativesRankingLoss,
    # It runs further forwards and backwards from a hook inside backward.
    "cached": lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=1),
}


def embedder(recipe, options, pairs):
    args = SentenceTransformerTrainingArguments(**options)
    model = SentenceTransformer("bert")
    return SentenceTransformerTrainer(model, args, train_dataset=pairs, loss=LOSSES[recipe](model))


def reranker(options, pairs):
    args = CrossEncoderTrainingArguments(**options)
    model = CrossEncoder("reranker")
    scored = pairs.add_column("label", [float(row % 2) for row in range(len(pairs))])
    return CrossEncoderTrainer(model, args, train_dataset=scored, loss=BinaryCrossEntropyLoss(model))


for recipe, options in json.loads(sys.argv[-1]):
    transformers.set_seed(0)
    pairs = datasets.Dataset.from_json("pairs.json")
    trainer = reranker(options, pairs) if recipe == "reranker" else embedder(recipe, options, pairs)
    trainer.train(resume_from_checkpoint=options.get("resume_from_checkpoint"))
    trainer.save_model()
