"""Continuous batching on a paged KV cache, checked against transformers' `generate`.

    python examples/serve.py ["a prompt" "another" ...]

Requests wait for a seat, are prefilled, decode together, and hand back their blocks when they stop.
Each layer makes one `apply_and_cache_` call. On a GPU, a decode step is one CUDA graph's replay.
"""

import argparse
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import rope_triton as rt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Hi!",
    "What is the capital of France?",
    "In two sentences, why is the sky blue by day?",
    "Name three primary colours.",
    "Write one line of Python that reverses a string, and say briefly how it works.",
]
BLOCK_SIZE = 16
PADDING = (0, 0, -1)  # an empty seat's token, position and slot; a negative slot is not written


@dataclass
class Request:
    prompt: list[int]
    answer: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)


class Server:
    """Runs a Llama-style model's weights, for `seats` requests of up to `longest` tokens."""

    def __init__(self, model: Any, seats: int, longest: int) -> None:
        self.model, self.seats, config = model, seats, model.config
        self.rope = rt.Rope.from_config(config).to(model.device)
        self.longest, self.most_blocks = longest, -(-longest // BLOCK_SIZE)
        self.free_blocks = list(range(seats * self.most_blocks))
        self.heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        attentions = [layer.self_attn for layer in model.model.layers]
        self.qkv_weights = [
            torch.cat((a.q_proj.weight, a.k_proj.weight, a.v_proj.weight)) for a in attentions
        ]
        shape = (2, len(self.free_blocks), BLOCK_SIZE, self.heads[1], self.rope.head_dim)
        self.caches = [rt.KVCache(*weight.new_zeros(shape)) for weight in self.qkv_weights]

        # A graph reads fixed addresses, so every decode step copies its inputs into these.
        self.rows = torch.tensor([[PADDING]] * seats, device=model.device)
        self.tables = self.rows.new_zeros(seats, self.most_blocks)
        self.decode_step = graphed(lambda: self.next_tokens(self.rows, self.tables), model.device)

    def generate(
        self, prompts: list[list[int]], most_tokens: int, stops: list[int]
    ) -> list[list[int]]:
        requests = [Request(prompt) for prompt in prompts]
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            if waiting and len(running) < self.seats:
                running.append(waiting.popleft())
                self.prefill(running[-1])
            else:
                self.decode(running)
            for request in list(running):
                if request.answer[-1] in stops or len(request.answer) >= most_tokens:
                    self.free_blocks += request.blocks
                    running = [other for other in running if other is not request]
        return [request.answer for request in requests]

    def prefill(self, request: Request) -> None:
        rows = [self.place(request, token, i) for i, token in enumerate(request.prompt)]
        inputs = (self.rows.new_tensor([x]) for x in (rows, self.block_table(request)))
        request.answer += self.next_tokens(*inputs).tolist()

    def decode(self, running: list[Request]) -> None:
        rows = [self.place(x, x.answer[-1], len(x.prompt) + len(x.answer) - 1) for x in running]
        rows += [PADDING] * (self.seats - len(running))
        self.rows[:, 0] = torch.tensor(rows)
        self.tables[: len(running)] = torch.tensor([self.block_table(x) for x in running])
        for request, token in zip(running, self.decode_step().tolist(), strict=False):
            request.answer.append(token)

    def place(self, request: Request, token: int, position: int) -> tuple[int, int, int]:
        """The token, its position and its slot, in a new block if the last is full."""
        block, row = divmod(position, BLOCK_SIZE)
        if block == len(request.blocks):
            request.blocks.append(self.free_blocks.pop())
        return token, position, request.blocks[block] * BLOCK_SIZE + row

    def block_table(self, request: Request) -> list[int]:
        return request.blocks + [0] * (self.most_blocks - len(request.blocks))

    def next_tokens(self, rows: Tensor, tables: Tensor) -> Tensor:
        """From `[B, S, 3]` results of `place` and `[B, blocks]` block tables. It never syncs."""
        tokens, positions, slots = rows.unbind(-1)
        cached = torch.arange(self.most_blocks * BLOCK_SIZE, device=rows.device)
        visible = cached <= positions[:, None, :, None]
        decoder = self.model.model
        x = decoder.embed_tokens(tokens)
        for layer, weight, cache in zip(decoder.layers, self.qkv_weights, self.caches, strict=True):
            qkv = F.linear(layer.input_layernorm(x), weight)
            q, k, v = qkv.view(*tokens.shape, -1, self.rope.head_dim).split(self.heads, 2)
            # Attention reads k from the cache, so k itself need not be written.
            self.rope.apply_and_cache_(
                q, k, v, cache, slots, positions, layout="bshd", seq_len=self.longest, write_k=False
            )
            x = x + layer.self_attn.o_proj(attend(q, cache, tables, visible).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(decoder.norm(x[:, -1])).argmax(-1)  # type: ignore[no-any-return]


def attend(q: Tensor, cache: rt.KVCache, tables: Tensor, visible: Tensor) -> Tensor:
    """Gathers the blocks. A real server would call a paged attention kernel here."""
    assert cache.v is not None
    k, v = (blocks[tables].flatten(1, 2).transpose(1, 2) for blocks in (cache.k, cache.v))
    attended = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, visible, enable_gqa=True)
    return attended.transpose(1, 2)


def graphed(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`step` as the replay of a CUDA graph, where there is a GPU."""
    if device.type != "cuda":
        return step
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        step()  # compiles the kernels; every seat is empty, so it caches nothing
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def generated(model: Any, prompt: list[int], most_tokens: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    whole = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=most_tokens, do_sample=False
    )
    return whole[0, len(prompt) :].tolist()  # type: ignore[no-any-return]


@torch.inference_mode()
def both_answers(
    model: Any, prompts: list[list[int]], most_tokens: int, seats: int = 3
) -> tuple[Any, Any]:
    """Ours, and transformers'."""
    stop = model.generation_config.eos_token_id
    server = Server(model, seats, max(map(len, prompts)) + most_tokens)
    ours = server.generate(prompts, most_tokens, stop if isinstance(stop, list) else [stop])
    return ours, [generated(model, prompt, most_tokens) for prompt in prompts]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=32, help="the most in an answer")
    parser.add_argument("--seats", type=int, default=3, help="requests that run at once")
    arguments = parser.parse_args(argv)
    if min(arguments.tokens, arguments.seats) < 1:
        parser.error("--tokens and --seats must be at least 1")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    chats = [[{"role": "user", "content": text}] for text in arguments.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    ours, theirs = both_answers(model, prompts, arguments.tokens, arguments.seats)
    for text, answer in zip(arguments.prompts, ours, strict=True):
        print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    print(f"the same {sum(map(len, ours))} tokens as generate:", ours == theirs)
    return int(ours != theirs)


if __name__ == "__main__":
    sys.exit(main())
