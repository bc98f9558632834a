"""The thinker on vLLM. vLLM only samples ids: the prompt, the text and the end are decided as on the native engine."""

from typing import Any

import torch
import vllm
from torch import Tensor
from vllm.config import StructuredOutputsConfig
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from ..contract import Gauges, Job, Setup
from ..errors import RequestError, SetupError
from ..inputs.lengths import reply_limit
from ..layers.config import stretched_context
from ..loading.checkpoint import Checkpoint, Weights
from ..loading.tokenizer import Tokenizer
from ..payloads import Prompt
from ..request import Request
from ..thinker.family import family_of, sampling_for
from ..thinker.grammars import GrammarCompiler, call_grammar
from ..thinker.hidden import HiddenFeed
from ..thinker.local import LocalThinker
from ..thinker.prompts import InputProcessor, RawPrompt
from ..thinker.reply import Reply
from ..thinker.stage import ThinkerParams
from .adapters import Adapters
from .connector import ask_for_rows, extraction_arguments
from .engine import VllmEngine, refusing, token_prompt
from .hidden import Extraction
from .startup import check_version

_CLONES_LAYER_ZERO = (0, 35)


class _AnyCheckpoint(Checkpoint):
    """vLLM reads the weights, so they may be quantised."""

    def json(self, name: str, *, required: bool = False) -> dict[str, Any]:
        content = super().json(name, required=required)
        content.pop("quantization_config", None)
        return content


class VllmThinker(LocalThinker):
    def __init__(self, setup: Setup) -> None:
        assert setup.model
        options = setup.options
        if "probe" in setup.outputs:
            raise SetupError("the `probe` port shows the native engine's steps. Set `engine: native`.")
        if options.cache_tokens:
            raise SetupError("`cache_tokens` is for the native engine. Size vLLM's cache with `memory_gib`.")
        self._checkpoint = _AnyCheckpoint(setup.model)
        weights = Weights(self._checkpoint, torch.device("cpu"), torch.float32, options.weights == "random")
        self._tokenizer = Tokenizer(weights)
        family = family_of(self._checkpoint)
        self._ends = family.end_tokens(self._checkpoint, self._tokenizer.end_token)
        # The id at each position of `prompt_embeds`. It is no word and no end, since a repetition penalty counts it.
        self._stand_in = min(set(self._tokenizer.markup.ids.values()) - self._ends, default=0)
        self._adapters = Adapters(options.loras)
        self._extraction = Extraction(setup, weights) if "hidden" in setup.outputs else None
        self._media = family.vllm_media(self._checkpoint)
        self._replies: dict[Job, Reply] = {}

        defaults = self._defaults(options) | self._adapters.arguments(setup.device)
        defaults |= self._media.arguments if self._media else {}
        self.engine = VllmEngine(setup, defaults, self._fixed(setup))
        config = self.engine.config
        self._vocabulary: int = config.get_vocab_size()
        sizes = self._vocabulary, config.get_hidden_size(), config.max_model_len
        processor = InputProcessor(self._tokenizer, *sizes, bool(self._media), family.has_thinking_switch)
        super().__init__(processor, GrammarCompiler(self._tokenizer, self._vocabulary, setup.wake))
        with self.engine.starting():
            self._adapters.load(self.engine, setup.device)
            self._try_out(Request(token_ids=[0, 1], cache_salt="start-up"))
            if self._media:
                self._try_out(Request(messages=self._media.example_messages(self.engine), cache_salt="start-up"))
            if self.takes_tools():  # vLLM reads the tokenizer again for its first grammar, while every stream waits
                forced = StructuredOutputsParams(grammar=call_grammar([{"name": "start_up"}]))
                params = vllm.SamplingParams(max_tokens=1, structured_outputs=forced, detokenize=False)
                self.engine.warm_up([[0, 1]], params)

    def _defaults(self, options: Any) -> dict[str, Any]:
        config, overrides = self._checkpoint.config, {}
        stated = config.get("max_position_embeddings")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        longest = stretched_context(stated, rope) if stated else options.context
        if stated and longest != stated:  # vLLM takes the stated number as stretched already
            overrides["max_position_embeddings"] = longest
        return {
            "hf_overrides": overrides,
            "runner": "generate",
            "load_format": "dummy" if options.weights == "random" else "auto",
            "max_model_len": min(options.context, longest) if options.context else -1,  # -1: what the cache can hold
            # With extraction, a decode row takes two positions of the budget.
            "max_num_batched_tokens": options.prefill_chunk and max(options.prefill_chunk, 2 * options.max_batch),
            "enable_prefix_caching": options.prefix_cache,
            "enable_prompt_embeds": True,
            "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),
        }

    def _fixed(self, setup: Setup) -> dict[str, Any]:
        if self._extraction is None:
            return {}
        eager_gpu = setup.device == "cuda" and setup.options.engine_args.get("enforce_eager")
        if eager_gpu and 0 in self._extraction.layers and check_version(vllm.__version__) < _CLONES_LAYER_ZERO:
            raise SetupError("with `enforce_eager` on a GPU, this vLLM may overwrite hidden layer 0. Use vLLM 0.35.")
        return extraction_arguments(self._extraction.layers)

    def _try_out(self, request: Request) -> None:
        """Runs a short request, so that an API which has changed fails the start and not a caller."""
        job = Job(
            request=request,
            params=ThinkerParams(max_tokens=2, ignore_eos=True, logprobs=0),
            seed=0,
            wanted=frozenset(["hidden"] if self._extraction else []),
            asks={"hidden": [{"layers": self._extraction.layers}]} if self._extraction else {},
        )
        self.add(job)
        reply = self._replies[job]
        while not job.done and self.step():
            pass
        self.remove(job)
        if not reply.finish_if_over():
            raise SetupError(f"a first request got no tokens or no hidden states from vLLM {vllm.__version__}")

    def gauges(self) -> Gauges:
        return self.engine.meter.gauges

    def close(self) -> None:
        super().close()
        self.engine.close()

    def remove(self, job: Job) -> None:
        super().remove(job)
        self._replies.pop(job, None)
        self.engine.remove(job)

    def begin(self, job: Job, raw: RawPrompt) -> None:
        lora = self._adapters.choose(job.params.lora)
        earlier = [id for entry in job.journal for id in entry.ids]
        # Without the last token, until the journal shows that the reply goes on. vLLM refuses a full context.
        rendered, prompt = self._render(job, raw, earlier[:-1])
        length = len(prompt.ids) if raw.embeds is None else len(raw.embeds)
        limit = self._fit(length, job.params.max_tokens)
        if self._extraction:
            feed = HiddenFeed(job, prompt.ids, length, self._extraction.depth, self._extraction.default)
            self._extraction.check(feed.layers)
        elif "hidden" in job.wanted:
            raise RequestError("vLLM was started without hidden states, since the graph does not read `hidden`")
        else:
            feed = HiddenFeed(job, prompt.ids, length, depth=0, default=[])  # it wants nothing
        reply = Reply(job, prompt, self._tokenizer, self._ends, limit, feed, raw.calls)
        if reply.finish_if_over():
            return
        if earlier and not reply.reason:
            rendered, _ = self._render(job, raw, earlier)
        self.engine.add(job, rendered, self._sampling(reply), lora)
        self._replies[job] = reply

    def step_engine(self) -> bool:
        # A paused job runs on: vLLM cannot hold one request back. Its `max_tokens` bounds what piles up.
        if not self.engine.busy:
            return False
        stepped = [(self._replies[self.engine.jobs[output.request_id]], output) for output in self.engine.step()]
        for reply, output in stepped:
            self._take_tokens(reply, output.outputs[0])
        if self._extraction and any(reply.feed.published < reply.feed.end for reply in self._replies.values()):
            for job, start, states in self._extraction.rows(self.engine):
                self._take_states(self._replies[job], start, states)
        for reply, output in stepped:
            if not reply.finish_if_over() and output.finished:
                reply.job.fail(RuntimeError(f"vLLM ended the request early: {output.outputs[0].finish_reason}"))
        return True

    def _take_tokens(self, reply: Reply, completion: Any) -> None:
        for index, token in enumerate(completion.token_ids):
            if reply.reason is None:
                top = completion.logprobs and {id: entry.logprob for id, entry in completion.logprobs[index].items()}
                reply.push(token, top)

    def _take_states(self, reply: Reply, start: int, states: Tensor) -> None:
        assert self._extraction
        states = states[: max(0, reply.inputs - start)]  # without a draft that was not taken, or one past the end
        if start > reply.feed.published:
            reply.job.fail(RuntimeError(f"vLLM skipped the hidden state of position {reply.feed.published}"))
        elif reply.feed.wants(start + len(states)):
            reply.feed.publish(start, self._extraction.layers, states)

    def _render(self, job: Job, raw: RawPrompt, earlier: list[int]) -> tuple[dict[str, Any], Prompt]:
        prompt = token_prompt(raw.ids + earlier, job.request.cache_salt)
        if raw.media:
            assert self._media
            return self._media.render(self.engine, raw, prompt)
        length = len(raw.ids if raw.embeds is None else raw.embeds)
        self._fit(length, job.params.max_tokens)
        if raw.embeds is not None:
            embeds = raw.embeds.to("cpu", self.engine.config.dtype)
            prompt["prompt_embeds"] = torch.cat([embeds, embeds.new_zeros(len(earlier), embeds.shape[1])])
            # The mixed form, even with no earlier tokens: extraction kills the engine on a prompt without ids.
            prompt["prompt_token_ids"] = [self._stand_in] * length + earlier
            prompt["prompt_is_token_ids"] = [False] * length + [True] * len(earlier)
        return self.engine.render(prompt), Prompt(raw.ids)

    def _fit(self, length: int, asked: int | None) -> int:
        return reply_limit(self.engine.config.max_model_len, length, asked, "max_tokens", "`memory_gib`")

    @refusing("the params")
    def _sampling(self, reply: Reply) -> Any:
        job, done = reply.job, len(reply.tokens)
        sampling = sampling_for(self._checkpoint, job.params)
        grammar = reply.calls.grammar if reply.calls and not reply.reason else None
        return vllm.SamplingParams(
            temperature=0 if sampling.greedy else sampling.temperature,
            top_k=min(sampling.top_k, self._vocabulary),
            top_p=sampling.top_p,
            repetition_penalty=sampling.repetition_penalty,
            seed=None if sampling.greedy else (job.seed + done) % 2**63,  # a resumed reply must not repeat its draws
            max_tokens=1 if reply.reason else reply.limit - done,  # a finished reply needs only its hidden states
            logprobs=job.params.logprobs,
            structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args=ask_for_rows(self.engine.name(job), reply.feed.end) if reply.feed.end else None,
        )
