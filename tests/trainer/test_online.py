"""`compact` and `profile` on trl's trainers that generate, and on those that we don't support."""

import copy
import importlib
import warnings

import numpy as np
import pytest
import tokenizers
import transformers
from datasets import Dataset

import fastcollate as fc
from compacting import counting
from trainers import DESCENT, weights
from trl_trainers import WORDS, texts, tokenizer

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
QUIET |= DESCENT | {"learning_rate": 0.1, "logging_steps": 1, "gradient_checkpointing": False}
# Long prompts that have little in common, so only a group's own rows can share one.
PROMPTS = [" ".join(np.random.default_rng(n).choice(WORDS, 30 + n)) for n in range(14)]


def saved_model(folder, seed=0, words=None):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=words or len(WORDS) + 2,
        num_hidden_layers=1,
        pad_token_id=0,
        eos_token_id=1,
        **sizes,
    )
    config.initializer_range = 0.2
    transformers.set_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def online(kind, folder, rewarded, trainer=None, adapter=None, **options):
    def reward(completions, **_):
        rewarded.append(completions)
        return [float(sum(map(ord, text)) % 7) for text in completions]

    sizes = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "num_generations": 4,
    }
    sizes |= {
        "max_completion_length": 8,
        "max_steps": 2,
        "beta": 0.1,
        "per_device_eval_batch_size": 4,
    }
    rows = Dataset.from_dict({"prompt": PROMPTS})
    built = (trainer or getattr(trl, f"{kind}Trainer"))(
        saved_model(folder),
        reward,
        getattr(trl, f"{kind}Config")(folder, **QUIET | sizes | options),
        train_dataset=rows,
        eval_dataset=rows.select(range(2)),
        processing_class=tokenizer(),
        peft_config=adapter,
    )
    built.remove_callback(transformers.PrinterCallback)
    return built


def run(kind, folder, compact, **options):
    """The completions, the weights, and the tokens of the policy's passes in the update."""
    rewarded, tokens = [], []
    trainer = online(kind, folder, rewarded, **options)
    backward = trainer.accelerator.backward
    with counting() as counts:
        # One layer has seven linear maps.
        trainer.accelerator.backward = lambda *a, **k: (
            tokens.append(counts[-7]) or backward(*a, **k)
        )
        (fc.attach(trainer, compact=True) if compact else trainer).train()
    return rewarded, weights(trainer), sum(tokens), trainer


ADDITIVE = ["grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
# The trainer, its options, and whether a group's answers may be brought together.
RUNS = {
    **{name: ("GRPO", {"loss_type": name}, True) for name in ADDITIVE},
    "bnpo": ("GRPO", {"loss_type": "bnpo"}, False),
    "entropy quantile": ("GRPO", {"top_entropy_quantile": 0.5}, False),
    "entropy bonus": ("GRPO", {"entropy_coef": 0.5}, False),
    "by sequence": ("GRPO", {"importance_sampling_level": "sequence", "num_iterations": 2}, True),
    "truncated": ("GRPO", {"mask_truncated_completions": True, "pad_to_multiple_of": 3}, True),
    "two generations a step": ("GRPO", {"steps_per_generation": 2}, True),
    "checkpointing": ("GRPO", {"gradient_checkpointing": True}, True),
    "head in float32": ("GRPO", {"cast_lm_head_to_fp32": True}, True),
    "RLOO": ("RLOO", {}, True),
    # In these a step has only some of a group's answers.
    "two steps a generation": ("GRPO", {"steps_per_generation": 8}, None),
    "steps that straddle": (
        "GRPO",
        {"steps_per_generation": 6, "num_iterations": 2, "max_steps": 4},
        None,
    ),
    "an epoch's short last step": (
        "RLOO",
        {
            "steps_per_generation": 7,
            "gradient_accumulation_steps": 3,
            "max_steps": 8,
            "learning_rate": 0.01,
        },
        None,
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_run_is_stocks(name, tmp_path):
    kind, options, is_regrouped = RUNS[name]
    (completions, ours, less, _), (expected, theirs, more, _) = (
        run(kind, tmp_path, compact, **options) for compact in (True, False)
    )
    assert completions == expected
    assert ours == pytest.approx(theirs, abs=2e-5)
    assert not np.allclose(theirs, weights(online(kind, tmp_path, [])), atol=1e-3)
    assert less < more
    if is_regrouped is not None:
        assert (less < 0.45 * more) == is_regrouped


def test_the_logs_and_the_evaluation_are_stocks_but_for_means_of_micro_batches(tmp_path):
    ours, theirs = (run("GRPO", tmp_path, compact)[3] for compact in (True, False))
    for trainer in (ours, theirs):
        transformers.set_seed(0)
        trainer.evaluate()
    for found, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        names = [
            x for x in expected if not x.endswith(("time", "second")) and x not in ("kl", "entropy")
        ]
        assert [found[x] for x in names] == pytest.approx([expected[x] for x in names], abs=1e-4)


def test_the_reference_and_the_old_policy_are_compacted_too(tmp_path):
    def without_gradients(compact):
        trainer = fc.attach(online("GRPO", tmp_path, [], steps_per_generation=8), compact=True)
        trainer = trainer if compact else online("GRPO", tmp_path, [], steps_per_generation=8)
        generate, rewards, marks = trainer._generate, trainer._calculate_rewards, []
        with counting() as counts:
            trainer._generate = lambda *a: (generate(*a), marks.append(len(counts)))[0]
            trainer._calculate_rewards = lambda *a: marks.append(len(counts)) or rewards(*a)
            trainer.train()
        return sum(counts[: marks[0]]), sum(counts[marks[0] : marks[1]])

    (our_generation, our_scoring), (generation, scoring) = map(without_gradients, (True, False))
    assert our_generation == generation
    assert our_scoring < 0.6 * scoring


def test_an_adapter_and_a_subclass_with_its_own_loss(tmp_path):
    peft = pytest.importorskip("peft")

    class Squared(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return (1 + super()._compute_loss(model, inputs)).square()

    options = {"trainer": Squared, "adapter": peft.LoraConfig(task_type="CAUSAL_LM")}
    ours, theirs = (run("GRPO", tmp_path, x, **copy.deepcopy(options)) for x in (True, False))
    assert (ours[0], ours[1]) == (theirs[0], pytest.approx(theirs[1], abs=2e-5))


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_profile_calls_no_reward_and_changes_nothing(kind, is_attached, tmp_path):
    rewarded, options = [], {"gradient_checkpointing": True}
    trainer = online(kind, tmp_path, rewarded, **options)
    found = fc.profile(fc.attach(trainer, compact=True) if is_attached else trainer)
    assert (rewarded, found.padding > 0, found.ways["prefix"].gradient_difference < 1e-4) == (
        [],
        True,
        True,
    )
    assert "leaves generation alone" in found.notes[0]
    trainer.train()
    expected, expected_weights, _, stock = run(kind, tmp_path, is_attached, **options)
    assert (rewarded, weights(trainer)) == (expected, pytest.approx(expected_weights, abs=1e-7))
    assert trainer.state.num_input_tokens_seen == stock.state.num_input_tokens_seen
    assert list(trainer._logs["prompt"]) == list(stock._logs["prompt"])


def test_profile_calls_no_rollout_function(tmp_path):
    trainer = online("GRPO", tmp_path, [])
    trainer.rollout_func = pytest.fail
    with pytest.raises(ValueError, match="built without them"):
        fc.profile(trainer)


def byte_tokenizer():
    """Some trainers need one of bytes, or more words than their top k."""
    by_bytes = tokenizers.pre_tokenizers.ByteLevel
    words = ["<pad>", "<eos>", *sorted(by_bytes.alphabet())]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: n for n, word in enumerate(words)}, [])
    )
    core.pre_tokenizer, core.decoder = by_bytes(False), tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def _reward(completions, **_):
    return [float(len(text) % 5) for text in completions]


CHATS = {
    "messages": [
        [{"role": "user", "content": p}, {"role": "assistant", "content": "w1 w2"}] for p in PROMPTS
    ]
}
PAIRS, ASKED = texts("prompt", "chosen", "rejected"), {"prompt": PROMPTS}
SHORT = {"max_completion_length": 4}
# The module, the rows, the options, and the trainer's further arguments.
OTHERS = {
    "Distillation": ("trl", ASKED, SHORT, ["teacher_model"]),
    "CPO": ("trl.experimental.cpo", PAIRS, {}, []),
    "ORPO": ("trl.experimental.orpo", PAIRS, {}, []),
    "GKD": ("trl.experimental.gkd", CHATS, {"max_new_tokens": 4}, ["teacher_model"]),
    "GOLD": ("trl.experimental.gold", CHATS, SHORT, ["teacher_model"]),
    "IWOPD": ("trl.experimental.iw_opd", CHATS, SHORT, ["teacher_model"]),
    "GMPO": ("trl.experimental.gmpo", ASKED, SHORT | {"num_generations": 2}, ["reward_funcs"]),
    "OnlineDPO": ("trl.experimental.online_dpo", ASKED, {"max_new_tokens": 4}, ["reward_funcs"]),
    "SDFT": (
        "trl.experimental.sdft",
        ASKED | {"privileged_context": ["w3"] * 14},
        SHORT | {"num_generations": 2},
        [],
    ),
    "SDPO": ("trl.experimental.sdpo", ASKED, SHORT | {"num_generations": 2}, ["reward_funcs"]),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_trainer_is_exact_or_says_that_it_is_left_alone(kind, tmp_path, caplog):
    name, rows, options, further = OTHERS[kind]
    with warnings.catch_warnings(action="ignore"):
        module = importlib.import_module(name)

    def make():
        chat = byte_tokenizer()
        chat.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
        given = {
            "teacher_model": saved_model(tmp_path / "teacher", 1, len(chat)),
            "reward_funcs": _reward,
        }
        chat.save_pretrained(tmp_path / "teacher")
        arguments = QUIET | {"per_device_train_batch_size": 4, "max_steps": 2} | options
        return getattr(module, f"{kind}Trainer")(
            model=saved_model(tmp_path, 0, len(chat)),
            args=getattr(module, f"{kind}Config")(str(tmp_path), **arguments),
            train_dataset=Dataset.from_dict(rows),
            processing_class=chat,
            **{one: given[one] for one in further},
        )

    stock = make()
    stock.train()
    ours = fc.attach(make(), compact=True)
    ours.train()
    assert weights(ours) == pytest.approx(weights(stock), abs=2e-5)
    assert (f"trl's {kind}Trainer is unsupported" in caplog.text) == (kind != "GMPO")
    if kind in ("CPO", "ORPO"):
        assert "is unsupported" in fc.profile(ours).ways["prefix"].problem
    elif kind not in ("GMPO", "GKD"):
        with pytest.raises(ValueError, match="is unsupported"):
            fc.profile(ours)
