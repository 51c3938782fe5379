"""A loaded Model among threads and callbacks, and at its end."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from qtool import api
from qtool.api.model import taking_turns

PROMPTS = ["The old man", "A lighthouse stood", "In the morning she", "Nobody knew why"]


def answer(model, prompt, **options):
    return api.generate(model, prompt, max_new_tokens=12, **options).text


@pytest.mark.slow
def test_threads_that_share_models_each_get_their_own_answer(model, text):
    first = api.load(model)
    second = api.load(model, quant="int8")

    def pause(*_):
        time.sleep(0.001)

    def score(ours, theirs):
        return api.evaluate(ours, text, reference=theirs, seq_length=32, limit=3, progress=pause).scores

    jobs = [lambda prompt=prompt: answer(first, prompt, on_text=pause) for prompt in PROMPTS]
    jobs += [lambda: score(first, second), lambda: score(second, first)]
    jobs += [lambda: answer(second, PROMPTS[0], on_text=pause)]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(job) for job in jobs]
        assert [future.result(60) for future in futures] == expected


def test_a_call_waits_for_the_one_that_has_the_model(model, text):
    loaded = api.load(model)
    with ThreadPoolExecutor(2) as pool:
        with taking_turns(loaded):
            futures = [pool.submit(answer, loaded, "a"), pool.submit(api.evaluate, loaded, text, limit=1)]
            time.sleep(0.5)
            assert not any(future.done() for future in futures)
        assert all(future.result(60) for future in futures)


def test_a_callback_may_use_the_model_that_calls_it(model):
    loaded = api.load(model)
    expected = [answer(loaded, prompt) for prompt in PROMPTS[:2]]
    inner = set()
    outer = answer(loaded, PROMPTS[0], on_text=lambda _: inner.add(answer(loaded, PROMPTS[1])))
    assert [outer, *inner] == expected


def test_a_result_has_no_other_threads_warnings(model):
    roomy = api.load(model)
    cramped = api.load(model, max_seq_length=3)
    others = []

    def meanwhile(_):
        thread = threading.Thread(target=lambda: others.append(api.generate(cramped, "a")))
        thread.start()
        thread.join()

    assert api.generate(roomy, "a", max_new_tokens=2, on_sample=meanwhile).warnings == []
    assert "cut short" in others[0].warnings[0]


def test_a_dropped_model_frees_its_cache_at_once(model):
    gc.disable()
    try:
        loaded = api.load(model)
        answer(loaded, "a")
        cache = weakref.ref(loaded.runner.cache.states[0][0])
        del loaded
        assert cache() is None
    finally:
        gc.enable()
