import re

import pytest

from simflow.errors import InputError
from simflow.training.job import job_of
from simflow.training.launch.catalogue import catalogue, find_model, model_request
from simflow.training.model.counts import parameters

# Published sizes, where the name has none or a loose one.
BILLIONS = {
    "llama4-scout": 109,
    "llama4-maverick": 400,
    "mixtral-8x7b": 46.7,
    "mixtral-8x22b": 141,
    "qwen-7b": 7.7,
    "qwen2.5-7b": 7.61,
    "qwen2.5-14b": 14.7,
    "qwen3-14b": 14.8,
    "llama3.2-1b": 1.24,
    "llama3.2-3b": 3.21,
    "gpt-oss-20b": 20.9,
    "deepseek-v2-lite": 15.7,
    "deepseek-v2": 236,
    "deepseek-v3": 671,
    "deepseek-v3.2": 671,
    "deepseek-v4-flash": 284,
    "kimi-k2": 1040,
    "glm-4.5": 355,
    "glm-5": 744,
    "minimax-m2": 230,
    "nemotron3-nano": 31.6,
    "nemotron3-super": 120,
    "gemma2-2b": 2.6,
}


@pytest.mark.parametrize("name", catalogue())
def test_each_model_has_the_weights_that_it_is_known_for(name):
    if not (expected := BILLIONS.get(name)):
        size, unit = re.search(r"-([\d.]+)([bm])", name).groups()
        expected = float(size) / (1000 if unit == "m" else 1)
    job, _ = job_of(model_request(name).options, 1)
    assert parameters(job) / 1e9 == pytest.approx(expected, rel=0.04)
    assert catalogue()[name]["source"]


def test_every_name_finds_its_own_entry():
    for name, entry in catalogue().items():
        assert {find_model(each) for each in [name, *entry["aliases"]]} == {name}


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("Llama_3-70B", "llama3-70b"),
        ("llama370b", "llama3-70b"),
        ("llama31_70b", "llama3-70b"),
        ("meta-llama/Meta-Llama-3.1-70B-Instruct", "llama3-70b"),
        ("meta-llama/Llama-2-7b-chat-hf/", "llama2-7b"),
        ("Llama-4-Scout-17B-16E-Instruct", "llama4-scout"),
        ("Qwen/Qwen3-4B-Instruct-2507", "qwen3-4b"),
        ("deepseek-ai/DeepSeek-V3.2-Exp", "deepseek-v3.2"),
        ("openai/gpt-oss-20b", "gpt-oss-20b"),
        ("Kimi-K2-Instruct-0905", "kimi-k2"),
        ("google/gemma-3-27b-it", "gemma3-27b"),
        ("Mistral-7B-v0.1", "mistral-7b"),
        ("Mistral-7B-Instruct-v0.3", "mistral-7b-v0.3"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron3-nano"),
        ("gemma-31b", None),
        ("Qwen-34B", None),
        ("Qwen1.5-7B", None),
        ("Qwen3.5-4B", None),
        ("Llama-3.2-11B-Vision", None),
        ("Llama-3.1-Nemotron-Ultra-253B-v1", None),
        ("DeepSeek-R1-0528-Qwen3-8B", None),
        ("DeepSeek-V4-Pro", None),
        ("GLM-4.5-Air", None),
        ("Nemotron-3-Nano-4B", None),
    ],
)
def test_a_hub_name_finds_its_own_model_or_none(name, entry):
    assert find_model(name) == entry


def test_what_an_entry_cannot_hold_is_named():
    assert model_request("deepseek-v4-flash").not_modelled == ["hc_mult"]
    assert not model_request("gemma3-1b").not_modelled


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lama3-70b", "Did you mean llama3-70b"),
        ("absent.json", "cannot read it"),
        ("x" * 5000, "unknown model"),
        ("", "unknown model"),
        (".", "no config.json"),
    ],
)
def test_a_model_that_is_not_found(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        model_request(name)
