"""`openai-batch`. Every answer is read with the types of OpenAI's own client."""

import base64
import itertools
import json
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from openai.types import BatchError, Completion, CreateEmbeddingResponse, ErrorObject
from openai.types.chat import ChatCompletion

from freeride import Client, FreeRideError
from freeride.agents.temporary import running_agent
from freeride.tasks.language import continuous, openai_endpoints, openai_requests, records
from freeride.worker.joining import Shard
from freeride.worker.runner import run_task
from tests.attempts import SteppedClock
from tests.helpers import CORE, run_alone, task_status, trainer
from tests.tasks.language_models import BART, TEXTS, read_lines, save_model, save_tokenizer, write_lines

pytestmark = pytest.mark.lane("untimed")

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for turn in messages %}{% if turn.role == 'system' and not loop.first %}{{ raise_exception('too late') }}"
    "{% endif %}{{ {'system': 'home', 'user': 'a', 'assistant': 'on'}[turn.role] }} {{ turn.content }} {% endfor %}"
    "{{ last_word | default('on') }}"
)
TYPES = {"chat.completion": ChatCompletion, "text_completion": Completion, "list": CreateEmbeddingResponse}
BOTH_WAYS = pytest.mark.parametrize("way", ["--continuous", "--no-continuous"])


class Tiny:
    """A Llama with a context of 48 tokens. "mat" ends its answers."""

    def __init__(self):
        self.tokenizer = save_tokenizer("model", eos_token="</s>", chat_template=TEMPLATE)
        self.model = save_model("model", transformers.LlamaForCausalLM, max_position_embeddings=48, eos_token_id=11)

    def greedy(self, text, limit, **options):
        given = torch.tensor([self.tokenizer(text).input_ids])
        return self.model.generate(given, max_new_tokens=limit, **options)[0, given.shape[1] :].tolist()

    def text(self, tokens):
        return self.tokenizer.decode([token for token in tokens if token != 11], skip_special_tokens=True)


@pytest.fixture
def tiny():
    return Tiny()


def completion(prompt, **body):
    return {"url": "/v1/completions", "body": {"model": "model", "prompt": prompt, **body}}


def chat(messages, **body):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return {"url": "/v1/chat/completions", "body": {"model": "model", "messages": messages, **body}}


def embedding(texts, **body):
    return {"url": "/v1/embeddings", "body": {"model": "model", "input": texts, **body}}


def write_requests(requests):
    lines = [
        request if isinstance(request, str) else json.dumps({"custom_id": f"r{number}", "method": "POST"} | request)
        for number, request in enumerate(requests)
    ]
    Path("in.jsonl").write_text("\n".join(lines) + "\n")


def parsed(line):
    assert list(line) == ["id", "custom_id", "response", "error"]
    body = line["response"]["body"]
    assert line["response"]["status_code"] == (400 if line["error"] else 200)
    if line["error"]:
        assert BatchError.model_validate(line["error"], strict=True).message == body["error"]["message"]
        return ErrorObject.model_validate(body["error"], strict=True)
    answer = TYPES[body["object"]].model_validate(body, strict=True)
    assert not answer.model_extra
    return answer


def answers(requests, *options, model="model"):
    write_requests(requests)
    run_alone("openai-batch", "in.jsonl", "--model", model, "--out", "out.jsonl", *options)
    return list(map(parsed, read_lines()))


def texts(answer):
    return [choice.message.content if isinstance(answer, ChatCompletion) else choice.text for choice in answer.choices]


@BOTH_WAYS
def test_each_request_has_its_own_limit_and_gets_usage_and_a_finish_reason(tiny, way):
    cases = [(text, 1 + number * 5 % 13) for number, text in enumerate(TEXTS * 2)]
    requests = [completion(text, max_tokens=limit, temperature=0) for text, limit in cases]
    requests += [chat(text, max_completion_tokens=limit, temperature=0) for text, limit in cases]
    prompts = [*cases, *((f"a {text} on", limit) for text, limit in cases)]
    found = answers(requests, way, "--batch=5")
    for (prompt, limit), answer in zip(prompts, found, strict=True):
        tokens = tiny.greedy(prompt, limit)
        assert texts(answer)[0].strip() == tiny.text(tokens).strip()
        assert answer.choices[0].finish_reason == ("stop" if tokens[-1] == 11 else "length")
        usage = answer.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt.split()), len(tokens))
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert {answer.choices[0].finish_reason for answer in found} == {"stop", "length"}
    assert {type(answer) for answer in found if texts(answer)[0].startswith(" ")} == {Completion}
    assert [line["custom_id"] for line in read_lines()] == [f"r{number}" for number in range(24)]
    assert len({line["id"] for line in read_lines()}) == 24


@BOTH_WAYS
def test_an_answer_ends_before_its_first_stop_string(tiny, way):
    tiny.model.generation_config.eos_token_id = None
    tiny.model.generation_config.save_pretrained("model")
    sampled = {"max_tokens": 40, "temperature": 2, "seed": 1}
    (whole,) = texts(answers([completion("the cat", **sampled)], way)[0])
    stops = [whole[start : start + 9] for start in (0, 7, 30, 61)]
    requests = [completion("the cat", stop=stop, **sampled) for stop in (*stops, ["never", stops[3], stops[2]], "cat!")]
    *stopped, earliest, never = answers(requests, way)
    limits = [answer.usage.completion_tokens - fewer for answer in stopped for fewer in (1, 0)]
    cut = answers([completion("the cat", **sampled | {"max_tokens": limit}) for limit in limits], way)
    for stop, answer, shorter, enough in zip(stops, stopped, cut[::2], cut[1::2], strict=True):
        assert (texts(answer), answer.choices[0].finish_reason) == ([whole[: whole.index(stop)]], "stop")
        assert stop in texts(enough)[0] and stop not in texts(shorter)[0]
    assert texts(earliest) == texts(stopped[2])
    assert (texts(never), never.choices[0].finish_reason) == ([whole], "length")


def test_a_seeded_request_gives_the_same_whatever_it_is_batched_with(tiny):
    seeded = [
        chat("the cat", seed=7, temperature=2, max_tokens=20, n=3),
        completion("dog", seed=7, temperature=1.5, top_p=0.9),
        completion("dog", seed=-(2**63), temperature=2, top_k=5),
        completion("far", temperature=0),
    ]
    alone = [texts(answers([request])[0]) for request in seeded]
    others = [completion(text, top_k=2, top_p=0.3, max_tokens=9) for text in TEXTS]
    for options in (["--continuous"], ["--continuous", "--batch=2"], ["--no-continuous"]):
        assert list(map(texts, answers([*others, *seeded, *others], *options)[6:10])) == alone
    assert len(set(alone[0])) == 3
    assert texts(answers([chat("the cat", seed=8, temperature=2, max_tokens=20, n=3)])[0]) != alone[0]
    assert len({texts(answer)[0] for answer in answers([chat("the cat", temperature=2)] * 8)}) > 4


def test_penalties_and_biases_follow_openais_formula(tiny):
    def penalise(tokens, scores):
        counts = tokens[0, 2:].bincount(minlength=14)
        return scores - 1.5 * counts - 0.5 * (counts > 0) - 100 * (torch.arange(14) == 11)

    options = {"frequency_penalty": 1.5, "presence_penalty": 0.5, "logit_bias": {"11": -100}}
    penalised, plain, forced = answers(
        [
            completion("the cat", temperature=0, **options),
            completion("the cat", temperature=0),
            completion("a dog ran far", max_tokens=2, logit_bias={"5": 100}),
        ]
    )
    assert texts(penalised)[0].strip() == tiny.text(tiny.greedy("the cat", 16, logits_processor=[penalise])).strip()
    assert texts(plain)[0].strip() == tiny.text(tiny.greedy("the cat", 16)).strip() != texts(penalised)[0].strip()
    assert texts(forced) == [" cat cat"]


def test_the_other_forms_of_a_request(tiny, capsys, monkeypatch):
    monkeypatch.setattr(openai_endpoints, "CHAT_TOKENS", 3)
    greedy = {"temperature": 0, "max_tokens": 4}
    turns = [
        {"role": "developer", "content": "far"},
        {"role": "user", "content": [{"type": "text", "text": "cat"}], "name": None},
        {"role": "assistant", "content": "dog"},
    ]
    turned_off = {"stream": False, "logprobs": False, "tools": [], "response_format": {"type": "text"}, "stop": None}
    dog, cat, both, tokens, echoed, talk, flat, defaults, unlimited = answers(
        [
            completion("dog", **greedy),
            completion("the cat", **greedy),
            completion(["dog", [4, 5]], n=2, **greedy),
            completion([4, 5], temperature="0", max_tokens=4.0),
            completion("the cat", echo=True, **greedy),
            chat(turns, chat_template_kwargs={"last_word": "sat"}, **greedy),
            completion("home far a cat on dog sat", **greedy),
            completion("dog", **greedy | turned_off | {"model": "gpt-4o-mini", "user": "someone"}),
            chat("dog", logit_bias={"11": -100}),
        ]
    )
    assert texts(both) == texts(dog) * 2 + texts(cat) * 2
    assert ([choice.index for choice in both.choices], both.usage.prompt_tokens) == ([0, 1, 2, 3], 3)
    assert texts(tokens) == texts(cat)
    assert texts(echoed) == ["the cat" + texts(cat)[0]]
    assert (texts(talk)[0].strip(), talk.usage) == (texts(flat)[0].strip(), flat.usage)
    assert (texts(defaults), defaults.model) == (texts(dog), "model")
    assert unlimited.usage.completion_tokens == 3
    log = capsys.readouterr().out
    assert "also those that name 'gpt-4o-mini'" in log and "have no effect: user" in log


REFUSED = [
    ("{oops", "invalid_request", "not JSON"),
    ("[]", "invalid_request", "not a JSON object"),
    (completion("dog") | {"custom_id": 5}, "invalid_request", "custom_id"),
    (completion("dog") | {"custom_id": "r0"}, "duplicate_custom_id", "line 1 has"),
    (completion("dog") | {"method": "GET"}, "invalid_request", "method"),
    (completion("dog") | {"url": "/v1/responses"}, "invalid_url", "/v1/responses"),
    (completion("dog") | {"priority": 1}, "invalid_request", "priority"),
    (completion("dog", temprature=0), "unsupported_parameter", "temprature"),
    (completion("dog", logprobs=0), "unsupported_parameter", "logprobs"),
    (chat("dog", stream=True), "unsupported_parameter", "stream"),
    (chat("dog", tools=[{"type": "function"}]), "unsupported_parameter", "tools"),
    (chat("dog", response_format={"type": "json_object"}), "unsupported_parameter", "response_format"),
    (chat("dog", chat_template_kwargs={"chat_template": "x"}), "unsupported_parameter", "chat_template"),
    (chat([{"role": "user", "content": [{"type": "image_url"}]}]), "invalid_request", "image_url"),
    (chat([{"role": "user", "content": "dog", "name": "Al"}]), "unsupported_parameter", "name"),
    (chat([{"role": "user", "content": "a"}, {"role": "system", "content": "a"}]), "invalid_request", "too late"),
    (chat([]), "invalid_request", "messages"),
    (chat("dog", max_tokens=1, max_completion_tokens=2), "invalid_request", "differ"),
    (completion("dog", temperature=2.5), "invalid_request", "temperature"),
    (completion("dog", max_tokens=0), "invalid_request", "max_tokens"),
    (completion("dog", max_tokens=2.5), "invalid_request", "max_tokens"),
    (completion("dog", top_p=float("nan")), "invalid_request", "top_p"),
    (completion("dog", temperature="nan"), "invalid_request", "temperature"),
    (completion("dog", stop=""), "invalid_request", "stop"),
    (completion("dog", logit_bias={"14": 1}), "invalid_request", "logit_bias"),
    (completion(["dog", "cat"], n=65), "invalid_request", "limit of 128"),
    (completion(["dog", 4]), "invalid_request", "mixes"),
    (completion([[4], []]), "invalid_request", "no tokens"),
    (completion([4, 14]), "invalid_request", "token 14"),
    (completion("\ud800"), "invalid_request", "UTF-8"),
    (completion([4] * 48), "context_length_exceeded", "48 tokens"),
    (completion([4] * 40, max_tokens=9), "context_length_exceeded", "room for 9"),
    (embedding(["dog", " ".join(["cat"] * 49)]), "context_length_exceeded", "input 1 has 49"),
    (embedding("dog", dimensions=8), "unsupported_parameter", "32 numbers"),
    (embedding([4, 5]), "invalid_request", "input"),
]


def test_a_request_that_cannot_be_honoured_gets_an_error_line_and_the_rest_are_answered(tiny, capsys):
    requests = [completion([4] * 40, max_tokens=8), *(request for request, _, _ in REFUSED), embedding("dog")]
    first, *errors, last = answers(requests)
    assert (type(first), type(last)) == (Completion, CreateEmbeddingResponse)
    for number, ((request, code, cause), error) in enumerate(zip(REFUSED, errors, strict=True), 2):
        assert error.code == code, request
        assert error.message.startswith(f"in.jsonl, line {number}: ") and cause in error.message
    assert [line["custom_id"] for line in read_lines()[:6]] == ["r0", None, None, None, "r0", "r5"]
    assert f"{len(REFUSED)} of them errors" in capsys.readouterr().out


def test_the_wrong_file_is_refused_and_so_is_too_long_a_one(tiny, monkeypatch):
    write_lines("prompt", ["why?"])
    with pytest.raises(FreeRideError, match=r"line 1: .* each line must look like"):
        run_alone("openai-batch", "in.jsonl", "--model=model", "--out=out.jsonl")
    with pytest.raises(FreeRideError, match="is empty"):
        answers([])
    monkeypatch.setattr(openai_requests, "MOST_REQUESTS", 2)
    with pytest.raises(FreeRideError, match="over the limit of 2 requests"):
        answers([completion("dog")] * 3)
    assert not Path("out.jsonl").exists()


def test_embeddings_equal_those_of_embed_and_their_model_is_not_made_to_chat():
    save_tokenizer("model", pad_token="<pad>")
    save_model("model", transformers.RobertaModel)
    write_lines("text", TEXTS)
    run_alone("embed", "in.jsonl", "--model=model", "--out=out.jsonl")
    expected = [line["embedding"] for line in read_lines()]
    many, one, refusal = answers([embedding(TEXTS), embedding(TEXTS[2], dimensions=32), chat("dog")], "--batch=4")
    np.testing.assert_allclose([item.embedding for item in many.data], expected, atol=1e-5)
    np.testing.assert_allclose(one.data[0].embedding, expected[2], atol=1e-5)
    assert [item.index for item in many.data] == list(range(6))
    assert (many.usage.total_tokens, one.usage.prompt_tokens) == (len(" ".join(TEXTS).split()), 4)
    assert (refusal.code, refusal.message) == ("unsupported_model", "in.jsonl, line 3: model does not generate text")
    write_requests([embedding(TEXTS[0], encoding_format="base64")])
    run_alone("openai-batch", "in.jsonl", "--model=model", "--out=out.jsonl")
    packed = read_lines()[0]["response"]["body"]["data"][0]["embedding"]
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed), "<f4"), expected[0], atol=1e-5)


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "BartForConditionalGeneration", "BartForCausalLM"])
def test_static_batches_of_mixed_limits_give_what_each_request_gives_alone(kind):
    """Together, the longest prompt and the longest answer would pass the model's last position."""
    save_tokenizer("model", eos_token="</s>")
    shape = BART if "Bart" in kind else {"bos_token_id": None, "eos_token_id": None}
    save_model("model", getattr(transformers, kind), max_position_embeddings=16, **shape)
    requests = [completion([4 + length] * length, max_tokens=15 - length, seed=1) for length in (1, 9, 2, 8, 8)]
    *together, refusal = answers([*requests, chat("dog")], "--no-continuous")
    alone = answers(requests, "--no-continuous", "--batch=1")
    assert [(answer.choices, answer.usage) for answer in together] == [(one.choices, one.usage) for one in alone]
    assert "has no chat template" in refusal.message


class Evicting(SteppedClock):
    def __init__(self, at_step):
        super().__init__()
        self._at_step = at_step

    def before_step(self):
        super().before_step()
        if self.steps == self._at_step:
            signal.raise_signal(signal.SIGTERM)


def varied_requests():
    sampled = [chat(text, max_tokens=4, n=1 + number % 2) for number, text in enumerate(TEXTS)]
    greedy = [completion(text, temperature=0, max_tokens=3, stop="ran") for text in TEXTS]
    odd = ["oops", completion("dog", max_tokens=2, frequency_penalty=1), embedding(TEXTS)]
    return [*sampled, *odd, *greedy, completion("dog") | {"custom_id": "r1"}]


@pytest.fixture
def own_signal_handler():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


@BOTH_WAYS
def test_a_task_that_is_evicted_again_and_again_writes_the_same_file(tiny, way, monkeypatch, own_signal_handler):
    monkeypatch.setattr(records, "WINDOW", 9)
    monkeypatch.setattr(continuous, "BATCHES_IN_A_GROUP", 2)
    answers(varied_requests(), way, "--batch=2")
    words = ["in.jsonl", "--model=model", "--out=resumed.jsonl", way, "--batch=2"]
    for attempt in itertools.count(1):
        assert attempt < 10
        try:
            evicting = Evicting(18 if way == "--continuous" else 4)
            run_task("openai-batch", words, "cpu", evicting, Path("checkpoint").resolve())
            break
        except SystemExit:
            assert not Path("resumed.jsonl").exists()
    assert attempt > 2
    assert Path("resumed.jsonl").read_text() == Path("out.jsonl").read_text()


def test_shards_write_the_same_file_and_see_a_duplicate_in_another_shard(tiny, monkeypatch, own_signal_handler):
    assert answers(varied_requests())[-1].code == "duplicate_custom_id"
    (shared := Path("shared").resolve()).mkdir()
    monkeypatch.setenv("FREERIDE_SHARDS_DIR", str(shared))
    for index in (1, 0):
        (own := Path(f"task{index}").resolve()).mkdir()
        monkeypatch.setenv("FREERIDE_TASK_DIR", str(own))
        words = ["in.jsonl", "--model=model", "--out=joined.jsonl"]
        run_task("openai-batch", words, "cpu", SteppedClock(), own / "checkpoint", Shard(index, 2, shared))
    joined, whole = (list(map(parsed, read_lines(name))) for name in ("joined.jsonl", "out.jsonl"))
    assert joined == whole


@pytest.mark.exhaustive
def test_a_real_instruction_model_answers_as_in_transformers_alone_and_in_bubbles_across_an_eviction():
    questions = ["What is the capital of France?", "Name a colour.", "Why is the sky blue?"]
    talks = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in questions]
    limits = [10, 3, 6]
    tokenizer = transformers.AutoTokenizer.from_pretrained(INSTRUCT)
    model = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)
    expected = []
    for talk, limit in zip(talks, limits, strict=True):
        given = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_tensors="pt")
        made = model.generate(**given, max_new_tokens=limit, do_sample=False)[0, given.input_ids.shape[1] :]
        expected.append([tokenizer.decode(made, skip_special_tokens=True)])
    assert "Paris" in expected[0][0]
    requests = [chat(talk, max_tokens=limit, temperature=0) for talk, limit in zip(talks, limits, strict=True)]
    assert list(map(texts, answers(requests, "--no-continuous", model=INSTRUCT))) == expected

    client = Client()
    with trainer(wait_s=0.2):
        with running_agent([CORE]):
            task_id = client.submit("openai-batch", "in.jsonl", "--model", INSTRUCT, "--out=lent.jsonl", "--batch=2")
            while (status := task_status(client, task_id))["steps"] < 3:
                assert status["state"] != "failed", client.logs(task_id)
                time.sleep(0.1)  # the task has low priority, and may share this core
        assert not Path("lent.jsonl").exists()
        with running_agent([CORE]):  # an agent that is stopped evicts its tasks
            (status,) = client.wait(task_id)
    assert status["state"] == "done", client.logs(task_id)
    assert client.logs(task_id).count("continuous batches") == 2
    assert Path("lent.jsonl").read_text() == Path("out.jsonl").read_text()
