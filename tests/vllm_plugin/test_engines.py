"""Prefill, decode and a trainer, with real engines and a real model."""

import random
import time
from contextlib import ExitStack

import pytest
from engines import BLOCK_BYTES, BLOCK_SIZE, FOR_PREFILL, Engine, for_any_prompt, until
from trainer import Trainer

#: Nothing that takes "about a second" may take this long, which is under every timeout here.
PROMPTLY = 4
LOAD_TIMEOUT = 6
LEASE = 5


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    engines = []

    def launch(**options):
        engines.append(Engine(tmp_path_factory.mktemp("engine") / "log", **options))
        return engines[-1]

    yield launch
    for engine in engines:
        engine.kill()


@pytest.fixture(scope="module")
def engines(launch):
    """Each can be prefill or decode. What the first lends is freed only by decode."""
    engines = {
        "prefill": launch(settings={"kv_lease_duration": 600}),
        "fail": launch(settings={"load_timeout": LOAD_TIMEOUT, "kv_lease_duration": LEASE}),
        "recompute": launch(
            policy="recompute",
            settings={"load_timeout": LOAD_TIMEOUT},
            weight_transfer_config={"backend": "anyrdma"},
        ),
    }
    for engine in engines.values():
        engine.used_blocks()
    return engines


@pytest.fixture(autouse=True)
def _ends_with_nothing_held(engines):
    yield
    for engine in engines.values():
        wait_until_free(engine)
        assert engine.call("reset_prefix_cache")


@pytest.fixture
def prefill(engines):
    return engines["prefill"]


@pytest.fixture
def decode(engines):
    """It cannot recompute what it fails to load."""
    return engines["fail"]


def wait_until_free(engine, seconds=PROMPTLY):
    until(lambda: engine.used_blocks() == 0, seconds)


def secret(word):
    """The word must be one token. It is in the first block, and the question in the second."""
    return (
        f"The secret word is {word}. Keep it in mind, as you will be asked for it when the rain "
        "has stopped and all the guests have gone home for the night.\n"
        'Question: What is the secret word?\nAnswer: The secret word is "'
    )


def tokens(count, seed):
    return {"prompt_token_ids": random.Random(seed).choices(range(100, 20_000), k=count)}


def check_that_the_cache_is_used(prefill, decode):
    params = for_any_prompt(prefill.prefill(secret("falcon")))
    assert "falcon" in decode.generate(secret("tiger"), params).text


@pytest.mark.parametrize("length", [1, BLOCK_SIZE, BLOCK_SIZE + 1, 100])
def test_decode_gives_the_tokens_of_one_engine(prefill, decode, length):
    prompt, before = tokens(length, seed=length), decode.bytes_read()
    result = decode.generate(prompt, prefill.prefill(prompt))
    assert result.tokens == prefill.generate(prompt).tokens
    assert decode.bytes_read() - before == -(-length // BLOCK_SIZE) * BLOCK_BYTES


def test_decode_answers_from_the_cache_that_it_was_sent(prefill, decode):
    assert "tiger" in prefill.generate(secret("tiger")).text
    check_that_the_cache_is_used(prefill, decode)


def test_only_the_blocks_that_decode_lacks_move(prefill, decode):
    decode.generate(tokens(2 * BLOCK_SIZE + 5, seed=1), max_tokens=1)
    prompt, before = tokens(4 * BLOCK_SIZE - 3, seed=1), decode.bytes_read()
    result = decode.generate(prompt, prefill.prefill(prompt))
    assert result.tokens == prefill.generate(prompt).tokens
    assert decode.bytes_read() - before == 2 * BLOCK_BYTES


def test_prefill_is_released_if_decode_lacks_nothing(prefill, decode):
    prompt, before = tokens(2 * BLOCK_SIZE + 1, seed=2), decode.bytes_read()
    expected = decode.generate(prompt).tokens
    params = prefill.prefill(tokens(2 * BLOCK_SIZE, seed=2))
    assert decode.generate(prompt, params).tokens == expected
    assert decode.bytes_read() == before


def test_fifty_requests_at_once_with_aborts(prefill, decode):
    choose = random.Random(0)
    prompts = [tokens(choose.randrange(2, 50), seed) for seed in range(50)]
    expected = [prefill.wait(name).tokens for name in prefill.start(prompts, max_tokens=4)]
    names = prefill.start(prompts, [FOR_PREFILL] * 50, max_tokens=1)
    params = [prefill.wait(name).params for name in names]
    names = decode.start(prompts, params, max_tokens=4)
    # The engine steps between these, so they find requests queued, loading and running.
    aborted = choose.sample(names, 20)
    for start in range(0, 20, 2):
        decode.abort(aborted[start : start + 2])
    for name, wanted in zip(names, expected, strict=True):
        if name not in aborted:
            assert decode.wait(name).tokens == wanted


def test_a_decode_that_freezes_loses_its_lease_and_then_recomputes(engines):
    prefill, decode = engines["fail"], engines["recompute"]
    params = for_any_prompt(prefill.prefill(secret("falcon")))
    with ExitStack() as stack:
        with prefill.frozen():
            (name,) = decode.start([secret("tiger")], [params])
            until(decode.used_blocks)
            stack.enter_context(decode.frozen())
        wait_until_free(prefill, LEASE + PROMPTLY)
    assert "tiger" in decode.wait(name).text


def test_a_request_that_prefill_aborts_lends_nothing(prefill):
    names = prefill.start([tokens(40, seed=3)], [FOR_PREFILL], max_tokens=400)
    until(prefill.used_blocks)
    prefill.abort(names)
    wait_until_free(prefill)


def test_a_frozen_prefill_holds_up_neither_steps_nor_an_abort(prefill, decode):
    prompt = tokens(100, seed=4)
    params = prefill.prefill(prompt)
    with prefill.frozen():
        names = decode.start([prompt], [params])
        assert decode.generate("Hello", max_tokens=1).finish_reason == "length"
        assert decode.used_blocks() == 4
        decode.abort(names)
        wait_until_free(decode, seconds=2)
    wait_until_free(prefill)


def check_both_policies(engines, prefill, stop):
    """Prefill has seen another word, so any use of its blocks would show."""
    expected = prefill.generate(secret("tiger")).tokens
    params = {
        policy: for_any_prompt(prefill.prefill(secret("falcon")))
        for policy in ("fail", "recompute")
    }
    with prefill.frozen():
        names = {key: engines[key].start([secret("tiger")], [params[key]])[0] for key in params}
        for policy in params:
            until(engines[policy].used_blocks)
        stop()
        failed = engines["fail"].wait(names["fail"])
        assert (failed.finish_reason, failed.tokens) == ("error", [])
        assert engines["recompute"].wait(names["recompute"]).tokens == expected


def test_a_prefill_that_stays_frozen_leads_to_the_policy(engines, prefill, decode):
    check_both_policies(engines, prefill, stop=lambda: None)
    assert f"prefill sent nothing within load_timeout, {LOAD_TIMEOUT} s" in decode.log.read_text()


def test_a_killed_prefill_leads_to_the_policy(engines, launch, prefill, decode):
    doomed = launch()
    check_that_the_cache_is_used(doomed, decode)
    wait_until_free(decode)
    assert decode.call("reset_prefix_cache")
    left = doomed.prefill(tokens(10, seed=5))
    check_both_policies(engines, doomed, stop=doomed.kill)
    assert decode.generate(tokens(10, seed=5), left).finish_reason == "error"
    check_that_the_cache_is_used(prefill, decode)


def test_blocks_that_nobody_claims_are_freed_after_the_lease(engines):
    prefill, decode = engines["fail"], engines["recompute"]
    started = time.monotonic()
    params = for_any_prompt(prefill.prefill(secret("falcon")))
    assert prefill.used_blocks() == 2
    wait_until_free(prefill, LEASE + PROMPTLY)
    assert time.monotonic() - started >= LEASE
    assert "tiger" in decode.generate(secret("tiger"), params).text
    assert "it has freed these blocks" in decode.log.read_text()


def test_a_ticket_serves_no_other_prompt(prefill, decode):
    params = prefill.prefill(secret("falcon"))
    assert decode.generate(secret("tiger"), params).finish_reason == "error"
    assert "its kv_transfer_params are another prompt's" in decode.log.read_text()
    assert "falcon" in decode.generate(secret("falcon"), params).text


def test_a_ticket_serves_samples_that_come_together_or_late(prefill, decode):
    prompt, before = secret("tiger"), decode.bytes_read()
    params = for_any_prompt(prefill.prefill(secret("falcon")))
    with prefill.frozen():
        names = decode.start([prompt] * 2, [params] * 2)
        until(decode.used_blocks)
        names += decode.start([prompt], [params])
        decode.generate("Hello", max_tokens=1)
    results = list(map(decode.wait, names))
    wait_until_free(prefill)
    results.append(decode.generate(prompt, params))
    assert ["falcon" in result.text for result in results] == [True] * 4
    assert decode.bytes_read() - before == 2 * 2 * BLOCK_BYTES


def test_a_request_that_decode_rejects_frees_prefill(prefill, decode):
    decode.reject(prefill.prefill(tokens(40, seed=8)))
    wait_until_free(prefill)


@pytest.mark.parametrize("params", [{}, {"anyrdma": {"version": 1, "workers": 7}}])
def test_params_of_no_use_fail_only_their_request(decode, params):
    result = decode.generate("Hello there", {"do_remote_prefill": True} | params)
    assert result.finish_reason == "error"


def test_an_engine_that_differs_is_refused_with_the_reason(launch, prefill):
    other = launch(dtype="bfloat16", block_size=64)
    assert other.generate("Hello", prefill.prefill("Hello")).finish_reason == "error"
    assert (
        "the dtype is torch.float32 at prefill and torch.bfloat16 at decode; "
        "the block size is 32 at prefill and 64 at decode"
    ) in other.log.read_text()
    other.kill()


def test_a_cache_that_is_not_handled_is_refused_at_start_up(launch):
    windowed = {"sliding_window": 64, "layer_types": ["sliding_attention"] * 30}
    with pytest.raises(RuntimeError, match="does not handle a cache under SlidingWindowManager"):
        launch(hf_overrides=windowed).used_blocks()


def check_new_weights(engine):
    prompt = tokens(8, seed=7)
    original = engine.generate(prompt).tokens
    with Trainer(engine, ranks=2) as trainer:
        expected = trainer.train_and_send(prompt["prompt_token_ids"])
        assert engine.call("reset_prefix_cache")
        assert engine.generate(prompt).tokens == expected != original
        with pytest.raises(RuntimeError, match="version 1 was asked for"):
            trainer.send_while_asking_for(1)
        trainer.restore_and_send()
    assert engine.call("reset_prefix_cache")
    assert engine.generate(prompt).tokens == original


def test_new_weights_from_an_fsdp2_trainer(engines):
    check_new_weights(engines["recompute"])


@pytest.mark.slow
def test_tensor_parallelism_at_either_end(launch, prefill, decode):
    parallel = launch(tensor_parallel_size=3, weight_transfer_config={"backend": "anyrdma"})
    check_that_the_cache_is_used(prefill, parallel)
    assert parallel.bytes_read() == 2 * BLOCK_BYTES
    prompt = tokens(70, seed=6)
    assert (
        decode.generate(prompt, parallel.prefill(prompt)).tokens == prefill.generate(prompt).tokens
    )
    wait_until_free(parallel)
    check_new_weights(parallel)
    parallel.kill()
