"""Compares lm-evaluation-harness's scores through /v1/completions with its `hf` back end's.

    pip install 'lm-eval[api]' accelerate
    tokenloom serve MODEL --dtype float32 &
    python benchmarks/lm_eval_check.py MODEL http://127.0.0.1:8000

The exit status is 1 if any differs by over 0.001, or if they disagree on which are greedy.
"""

import sys

import datasets
import lm_eval
from lm_eval.api.task import ConfigurableTask

WINDOW = 64  # tokens; short, so that the rolling task takes several
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Köln", "東京"]),
    ("Snow is", ["cold", "very hot indeed", "a verb"]),
    ("Two plus two equals", ["four", "22", "🦩"]),
    ("At night, moths fly towards", ["the light", "Tuesday", "def main():"]),
]
TEXTS = [
    "The tide rises twice a day, because the Moon pulls on the sea. " * 12,
    "Ein Café in 東京 serves crème brûlée.\n\n    for cup in cups:\n        drink(cup)\n" * 4,
]


def task(name: str, rows: list[dict], **config: object) -> ConfigurableTask:
    def data(**_: object) -> datasets.DatasetDict:
        return datasets.DatasetDict(test=datasets.Dataset.from_list(rows))

    return ConfigurableTask(
        config={"task": name, "custom_dataset": data, "test_split": "test", **config}
    )


def answers(back_end: str, **arguments: object) -> dict[str, list[tuple[float, bool | None]]]:
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    tasks = [
        task(
            "choice", rows, output_type="multiple_choice",
            doc_to_text="question", doc_to_choice="choices", doc_to_target=0,
        ),
        task(
            "rolling", [{"text": text} for text in TEXTS], output_type="loglikelihood_rolling",
            doc_to_text="", doc_to_target="text",
        ),
    ]  # fmt: skip
    samples = lm_eval.simple_evaluate(back_end, arguments, tasks, bootstrap_iters=0)["samples"]
    return {
        "choice": [tuple(pair) for row in samples["choice"] for pair in row["filtered_resps"]],
        "rolling": [(row["filtered_resps"][0], None) for row in samples["rolling"]],
    }


def main(model: str, url: str) -> bool:
    # The API client keeps two tokens of its max_length back from each window.
    ours = answers(
        "local-completions", model=model, base_url=f"{url}/v1/completions",
        tokenizer_backend="huggingface", batch_size=4, max_length=WINDOW + 2,
    )  # fmt: skip
    theirs = answers("hf", pretrained=model, dtype="float32", device="cpu", max_length=WINDOW)
    agreed = True
    for name in ours:
        pairs = list(zip(ours[name], theirs[name], strict=True))
        worst = max(abs(a[0] - b[0]) for a, b in pairs)
        print(f"{name}: {len(pairs)} log-likelihoods, largest difference {worst:.1e}")
        agreed &= worst <= 1e-3 and all(a[1] == b[1] for a, b in pairs)
    return agreed


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
