"""Train a small EAGLE-3 head, and compare the trainer's acceptance with the engine's.

    python benchmarks/train_eagle3.py FOLDER [--prompts 4096] [--seconds 15]

The model answers prompts that are composed here, and the head learns its distributions on those
answers. The head is saved to FOLDER in the original layout. If one is there already, it is only
measured: greedily, one request at a time, on prompts about words that it was not trained on, and on
open ones of other forms. The trainer's figure comes from the code here and transformers alone.
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from speculation_text import PROMPTS
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama import modeling_llama as llama

from tokenloom import LLM, Request, Result

DRAFTS, TRAINED_DRAFTS, DRAFT_VOCABULARY = 4, 3, 8192
LEARNING_RATE, WARM_UP_SHARE = 3e-3, 0.05
FORMS = [
    "Explain what {} has to do with {}.", "Write a short story about {} and {}.",
    "What is the difference between {} and {}?", "Give me five tips about {}, and one about {}.",
    "Write an email to a friend about {} and {}.", "Why does {} matter for {}?",
    "Write a Python function that handles {} and {}.", "How would you teach {} and {} to a child?",
    "What should I know about {} before I turn to {}?", "Describe the history of {} and {}.",
    "Make a plan that covers {}, and then {}.", "List the pros and cons of {} and of {}.",
]  # fmt: skip
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


class Head(nn.Module):
    """An EAGLE-3 head, with the names of the original layout."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config, size, eps = config, config.hidden_size, config.rms_norm_eps
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = llama.LlamaRMSNorm(size, eps)
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * size, outputs, bias=False))
        self.norm, self.rotary = llama.LlamaRMSNorm(size, eps), llama.LlamaRotaryEmbedding(config)
        self.lm_head = nn.Linear(size, config.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int64))
        self.register_buffer("t2d", torch.zeros(config.vocab_size, dtype=torch.bool))

    @property
    def target_ids(self) -> Tensor:
        return self.d2t + torch.arange(len(self.d2t), device=DEVICE)

    def forward(self, states: Tensor, embedded: Tensor, drafts: int) -> list[Tensor]:
        """Return each draft's logits after every position, given that the earlier ones were right.

        Draft n after position t reads token t + 1 + n. It attends to the first drafts up to t, and
        to those of its own chain.
        """
        layer, attention, hidden = self.midlayer, self.midlayer.self_attn, self.fc(states)
        positions = torch.arange(states.shape[1], device=DEVICE)
        masks = [positions[:, None] >= positions] + [positions[:, None] == positions] * (drafts - 1)
        keys, values, logits = [], [], []
        for draft in range(drafts):
            token = layer.input_layernorm(embedded.roll(-1 - draft, 1))
            pair = torch.cat([token, layer.hidden_norm(hidden)], -1)
            q, k, v = (
                project(pair).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = llama.apply_rotary_pos_emb(q, k, *self.rotary(q, positions[None] + draft))
            keys.append(llama.repeat_kv(k, attention.num_key_value_groups))
            values.append(llama.repeat_kv(v, attention.num_key_value_groups))
            mask = torch.cat(masks[: draft + 1], 1)
            mixed = F.scaled_dot_product_attention(
                q, torch.cat(keys, 2), torch.cat(values, 2), mask
            )
            hidden = hidden + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            logits.append(self.lm_head(self.norm(hidden)))
        return logits


def compose_prompts(model: str, count: int, held_out: int) -> tuple[list[str], list[str]]:
    """Return prompts to train on, and some about other words. The words are the tokenizer's."""
    tokenizer, pick = AutoTokenizer.from_pretrained(model), random.Random(0)
    pieces = tokenizer.batch_decode([[token] for token in range(min(len(tokenizer), 16000))])
    words = [one[1:] for one in pieces if len(one) > 6 and one[0] == " " and one[1:].isalpha()]
    pick.shuffle(words)
    seen, unseen = words[len(words) // 10 :], words[: len(words) // 10]
    return (
        [pick.choice(FORMS).format(*pick.sample(seen, 2)) for _ in range(count)],
        [FORMS[at % len(FORMS)].format(*pick.sample(unseen, 2)) for at in range(held_out)],
    )


def chat(prompt: str, **fields) -> Request:
    return Request(messages=[{"role": "user", "content": prompt}], **fields)


def padded(results: list[Result]) -> tuple[Tensor, Tensor]:
    """Return the ids of each prompt with its answer, and which of them are the answer's."""
    pairs = [(one.prompt_token_ids, one.outputs[0].token_ids) for one in results]
    length = -(-(max(len(a) + len(b) for a, b in pairs) + DRAFTS + 1) // 8) * 8
    ids = torch.zeros(len(pairs), length, dtype=torch.int64)
    answered = torch.zeros_like(ids, dtype=torch.bool)
    for row, (prompt, answer) in enumerate(pairs):
        ids[row, : len(prompt) + len(answer)] = torch.tensor([*prompt, *answer])
        answered[row, len(prompt) : len(prompt) + len(answer)] = True
    return ids.to(DEVICE), answered.to(DEVICE)


@torch.no_grad()
def target_states(target: nn.Module, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inputs of the three layers that the head reads, and the final hidden states."""
    count, size = target.config.num_hidden_layers, target.config.hidden_size
    kept = torch.empty(*ids.shape, 4 * size, dtype=DTYPE, device=DEVICE)
    for rows, out in zip(ids.split(64), kept.split(64), strict=True):
        states = target.model(rows, output_hidden_states=True, use_cache=False).hidden_states
        torch.cat([states[at] for at in (2, count // 2, count - 3, count)], -1, out=out)
    return kept[..., : 3 * size], kept[..., 3 * size :]


def train(target: nn.Module, answers: list[Result], seconds: float, most_steps: int) -> Head:
    """Train a head for `most_steps`, or if that is 0 for `seconds`.

    Its vocabulary is the tokens that the answers use most.
    """
    ids, answered = padded(answers)
    states, final = target_states(target, ids)
    config = LlamaConfig(**target.config.to_dict() | {"num_hidden_layers": 1})
    config.update({"draft_vocab_size": DRAFT_VOCABULARY, "tie_word_embeddings": False})
    config.intermediate_size = 4 * config.hidden_size
    torch.manual_seed(0)
    head, table = Head(config).to(DEVICE), target.get_input_embeddings().weight.detach()
    counts = ids[answered].bincount(minlength=config.vocab_size)
    chosen = counts.argsort(descending=True, stable=True)[:DRAFT_VOCABULARY].sort().values
    head.d2t.copy_(chosen - torch.arange(DRAFT_VOCABULARY, device=DEVICE))
    head.t2d[chosen] = True
    output_rows = target.lm_head.weight.detach()[chosen]
    head.lm_head.weight.data.copy_(output_rows)
    # A few of the target's features are far larger than the rest. `fc` takes the scales in the end.
    scales = states[:64][answered[:64]].float().square().mean(0).rsqrt()

    gpu, batch = DEVICE.type == "cuda", 32 if DEVICE.type == "cuda" else 4
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=gpu)
    steps, started = 0, time.monotonic()

    def progress() -> float:
        return steps / most_steps if most_steps else (time.monotonic() - started) / seconds

    while (done := progress()) < 1 or not steps:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * max(
            min(done / WARM_UP_SHARE, 1 - done), 0
        )
        rows = torch.randint(len(ids), (batch,), device=DEVICE)
        expected, loss = (final[rows] @ output_rows.T).softmax(-1), 0
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DTYPE is torch.bfloat16):
            drafted = head(states[rows] * scales, table[ids[rows]].float(), TRAINED_DRAFTS)
        for draft, logits in enumerate(drafted):
            counted = answered[rows].roll(-2 - draft, 1)
            matches = (expected.roll(-1 - draft, 1) * logits.log_softmax(-1)).sum(-1).float()
            loss -= 0.8**draft * (matches * counted).sum() / counted.sum()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        steps += 1
        if steps == 1:  # which also loads the kernels
            started = time.monotonic()
    head.fc.weight.data *= scales
    report(answer_tokens=int(answered.sum()), steps=steps, last_loss=round(loss.item(), 3))
    return head


@torch.no_grad()
def accepted_by_trainer(target: nn.Module, head: Head, results: list[Result], tokens: int) -> int:
    """Count the drafts that greedy decoding would accept in these answers of up to `tokens`.

    As in the engine, a step's drafts are made in the step before, and only for the room that is
    left if that one accepts all of its own. On a GPU the engine looks one step further ahead, and
    so drafts a little less just before `max_tokens`.
    """
    ids, answered = padded(results)
    embedded = target.get_input_embeddings()(ids).float()
    drafted = head(target_states(target, ids)[0].float(), embedded, DRAFTS)
    right = [
        (head.target_ids[logits.argmax(-1)] == ids.roll(-2 - at, 1)) & answered.roll(-2 - at, 1)
        for at, logits in enumerate(drafted)
    ]
    runs, total = torch.stack(right).int().cumprod(0).sum(0).tolist(), 0
    for run, result in zip(runs, results, strict=True):
        done, drafts = 1, 0
        while done < len(result.outputs[0].token_ids):
            accepted = min(run[len(result.prompt_token_ids) + done - 2], drafts)
            drafts = max(min(DRAFTS, tokens - done - drafts - 2), 0)
            total, done = total + accepted, done + accepted + 1
    return total


def answer_in_turn(llm: LLM, prompts: list[str], tokens: int) -> tuple[list[Result], float]:
    """Return the greedy answers, and their tokens a second with the prompts' time included."""
    llm.generate(chat("Hello"), max_tokens=16)
    started = time.monotonic()
    results = [llm.generate(chat(one), max_tokens=tokens, temperature=0) for one in prompts]
    return results, output_tokens(results) / (time.monotonic() - started)


def output_tokens(results: list[Result]) -> int:
    return sum(len(one.outputs[0].token_ids) for one in results)


def report(**row) -> None:
    print(json.dumps(row), flush=True)


def main(options: argparse.Namespace) -> None:
    model, folder, tokens = options.model, options.folder, options.tokens
    weights = folder / "pytorch_model.bin"
    training, composed = compose_prompts(model, options.prompts, options.held_out)
    held_out = {"composed": composed, "open": PROMPTS["open"][: options.held_out]}
    target = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).to(DEVICE)

    def engine(batch: int = 4, speculation: dict | None = None) -> LLM:
        sizes = {"max_model_len": tokens + 128, "max_batch_size": batch}
        sizes["kv_cache_tokens"] = batch * sizes["max_model_len"]
        return LLM(model, dtype=DTYPE, prefix_cache=False, speculation=speculation, **sizes)

    with engine() if weights.exists() else engine(min(options.prompts, 512)) as llm:
        plain = {name: answer_in_turn(llm, one, tokens) for name, one in held_out.items()}
        if not weights.exists():
            requests = [chat(prompt, seed=seed) for seed, prompt in enumerate(training)]
            answers = llm.generate(requests, max_tokens=tokens, temperature=0.5)
    if not weights.exists():
        head = train(target, answers, options.seconds, options.steps)
        head.config.save_pretrained(folder)
        torch.save(head.cpu().state_dict(), weights)
    head = Head(LlamaConfig.from_pretrained(folder))
    head.load_state_dict(torch.load(weights))
    head.to(DEVICE)

    for adaptive in (False, True) if options.adaptive else (False,):
        speculation = {"method": "eagle3", "model": folder, "draft_len": DRAFTS}
        with engine(speculation=speculation | {"adaptive": adaptive}) as llm:
            drafted = {name: answer_in_turn(llm, one, tokens) for name, one in held_out.items()}
        for name, (results, speed) in drafted.items():
            total, (expected, plain_speed) = output_tokens(results), plain[name]
            accepted = sum(one.aux.accepted_tokens for one in results)
            pairs = zip(results, expected, strict=True)
            report(
                prompts=name,
                adaptive=adaptive,
                tokens=total,
                accepted_by_engine=accepted,
                accepted_by_trainer=accepted_by_trainer(target, head, results, tokens),
                tokens_per_step=round(total / (total - accepted), 2),
                plain_tok_s=round(plain_speed, 1),
                tok_s=round(speed, 1),
                speed_up=round(speed / plain_speed, 2),
                equal_to_plain=sum(a.outputs[0].text == b.outputs[0].text for a, b in pairs),
            )


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the head is saved")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--prompts", type=int, default=4096, help="to train on")
    parser.add_argument("--held-out", type=int, default=12, help="prompts to measure on")
    parser.add_argument("--tokens", type=int, default=192, help="the most in an answer")
    parser.add_argument("--seconds", type=float, default=15, help="of training")
    parser.add_argument("--steps", type=int, default=0, help="of training, in place of --seconds")
    parser.add_argument("--adaptive", action="store_true", help="also measure adaptive drafts")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main(parse())
