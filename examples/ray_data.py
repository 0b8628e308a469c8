"""Answers every row of a dataset with Ray Data, on as many copies of a model as you ask for.

    pip install "ray[data]"
    python examples/ray_data.py questions.jsonl answers/ --model HuggingFaceTB/SmolLM2-135M-Instruct --replicas 2

Each line of the input has a `question`. Set RAY_ADDRESS to use a cluster, whose nodes must all reach both paths.
"""

import argparse

import ray

from shardline import LLM

parser = argparse.ArgumentParser(description="Answers a file of questions with Ray Data.")
parser.add_argument("questions", help="a JSONL file, or a folder of them")
parser.add_argument("answers", help="a folder for the results")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--replicas", type=int, default=1, help="copies of the model")
parser.add_argument("--cpus", type=int, default=1, help="cores for each copy")
parser.add_argument("--gpus", type=int, default=0, help="GPUs for each copy")
parser.add_argument("--batch-size", type=int, default=256, help="rows in each call, which run together")
args = parser.parse_args()

ray.init(include_dashboard=False)
questions = ray.data.read_json(args.questions, lines=True).repartition(target_num_rows_per_block=args.batch_size)
chats = questions.map(lambda row: row | {"messages": [{"role": "user", "content": row["question"]}]})
# The copies may take every core, so the input is prepared before they start, and writing reserves none.
answers = chats.materialize().map_batches(
    LLM,
    fn_constructor_args=[args.model],
    fn_constructor_kwargs={"threads": args.cpus, "tp": max(1, args.gpus)},  # any setting of `shardline serve`
    fn_kwargs={"max_tokens": 32, "temperature": 0},  # any field of a request
    batch_size=args.batch_size,
    compute=ray.data.ActorPoolStrategy(size=args.replicas),
    num_cpus=args.cpus,
    num_gpus=args.gpus,
)
answers = answers.select_columns(["question", "generated_text", "finish_reason", "error"], num_cpus=0)
answers.write_json(args.answers, ray_remote_args={"num_cpus": 0})
