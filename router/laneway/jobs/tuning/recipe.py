"""Supervised LoRA fine-tuning, with the loss on assistant turns alone.

The gateway copies this file into a job's folder, beside `settings.json` and `examples.jsonl`, and
the trainer runs it there. It needs torch, transformers and PEFT, and nothing of Laneway. Run again,
it goes on from its last checkpoint.
"""

import json
import math
import os
import random
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

CHECKPOINT_EVERY_S = 120.0
MAX_HELD_OUT = 200
#: One step's batch is taken in parts of about this many tokens.
TOKENS_AT_ONCE = 4096
IGNORED = -100

Sample = dict[str, torch.Tensor]


class Reporter(TrainerCallback):  # type: ignore[misc]
    """Writes the report, and asks for checkpoints."""

    def __init__(self, folder: Path) -> None:
        self._path, self._saved_at = folder / "report.json", time.monotonic()
        self.report = json.loads(self._path.read_text()) if self._path.exists() else {}

    def write(self, **fields: Any) -> None:
        self.report |= fields
        (part := self._path.with_suffix(".part")).write_text(json.dumps(self.report))
        part.replace(self._path)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = time.monotonic() - self._saved_at > CHECKPOINT_EVERY_S

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Marks a checkpoint as whole. Only those are resumed, as a crash may cut one short."""
        self._saved_at = time.monotonic()
        Path(args.output_dir, f"checkpoint-{state.global_step}", "whole").touch()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if "loss" in logs:
            self.write(step=state.global_step, steps=state.max_steps, loss=finite(logs["loss"]))


def finite(loss: Any) -> float:
    if not math.isfinite(float(loss)):
        raise ArithmeticError("the loss is no longer a number; lower the learning rate")
    return float(loss)


def spans_to_learn(tokenizer: Any, example: dict[str, Any]) -> dict[str, list[range]]:
    """Renders an example as texts, each with the spans of its assistant turns.

    That is one text, unless the template writes an earlier turn differently once another follows.
    """
    messages, texts = example["messages"], dict[str, list[range]]()

    def render(turns: list[dict[str, Any]], **options: bool) -> str:
        turns = [{k: v for k, v in turn.items() if k != "weight"} for turn in turns]
        tools = example["tools"]
        return str(tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, **options))

    whole = render(messages)
    system = messages[0]["content"].strip() if messages[0]["role"] == "system" else ""
    for number, message in enumerate(messages):
        if message.get("weight"):
            earlier, through = messages[:number], render(messages[: number + 1])
            before = prompt = render(earlier, add_generation_prompt=True)
            if not through.startswith(prompt):  # The question itself may be written differently.
                before = render([*earlier, {"role": "assistant", "content": "\0"}])
            start = len(os.path.commonprefix([before, through]))  # noqa: RUF071
            # Mistral's templates write the system prompt only while a user's turn is the last.
            if system in prompt and system not in through:
                asked, prompt = through[:start].rstrip(), prompt.rstrip()
                through, start = prompt + through[len(asked) :], start + len(prompt) - len(asked)
            span = range(start, len(through.rstrip()))
            texts.setdefault(whole if whole.startswith(through) else through, []).append(span)
    return texts


def samples_of(tokenizer: Any, example: dict[str, Any]) -> Iterator[Sample]:
    for text, spans in spans_to_learn(tokenizer, example).items():
        tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        labels = [
            token if any(end - 1 in span for span in spans) else IGNORED
            for token, (_, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
        ]
        yield {
            "input_ids": torch.tensor(tokens["input_ids"], dtype=torch.int32),
            "labels": torch.tensor(labels, dtype=torch.int32),
        }


def read_examples(path: Path, tokenizer: Any, most_tokens: int) -> tuple[list[list[Sample]], int]:
    """Returns the samples of each example with something to learn, and how many were cut short."""
    examples, truncated = [], 0
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                whole = list(samples_of(tokenizer, json.loads(line)))
            except Exception as error:
                raise ValueError(f"the chat template refuses example {number}: {error}") from error
            truncated += any(len(sample["labels"]) > most_tokens for sample in whole)
            cut = [{k: v[:most_tokens].clone() for k, v in sample.items()} for sample in whole]
            if kept := [sample for sample in cut if (sample["labels"][1:] != IGNORED).any()]:
                examples.append(kept)
    if not examples:
        raise ValueError(f"no assistant turn begins in the first {most_tokens:,} tokens")
    return examples, truncated


def load_model(settings: dict[str, Any], halved: bool) -> Any:
    """Loads the model as its checkpoint's own class, or vLLM might match no name of the adapter."""
    config = AutoConfig.from_pretrained(settings["weights"])
    own_class = getattr(transformers, (config.architectures or [""])[0], AutoModelForCausalLM)
    model = own_class.from_pretrained(
        settings["weights"],
        dtype=torch.bfloat16 if halved else torch.float32,
        device_map="auto" if torch.cuda.is_available() else None,  # Its layers over all the GPUs.
        use_safetensors=True,
    )
    # PEFT's `all-linear` would take in vision towers, and fused experts, which vLLM refuses.
    decoder = set(model.get_decoder().modules())
    linear = [
        n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and m in decoder
    ]
    rank = settings["rank"]
    lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=linear)
    return get_peft_model(model, lora)


def arguments(settings: dict[str, Any], samples: list[Sample], halved: bool, out: Path) -> Any:
    size, on_gpu = min(settings["batch_size"], len(samples)), torch.cuda.is_available()
    fits = max(1, TOKENS_AT_ONCE // max(len(sample["labels"]) for sample in samples))
    at_once = max(part for part in range(1, min(size, fits) + 1) if size % part == 0)
    return TrainingArguments(
        output_dir=str(out),
        num_train_epochs=settings["epochs"],
        learning_rate=settings["learning_rate"],
        lr_scheduler_type="cosine",
        warmup_steps=len(samples) * settings["epochs"] // size // 20,
        per_device_train_batch_size=at_once,
        per_device_eval_batch_size=at_once,
        gradient_accumulation_steps=size // at_once,
        gradient_checkpointing=on_gpu,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        bf16=halved,
        use_cpu=not on_gpu,
        seed=settings["seed"],
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        save_total_limit=2,
        prediction_loss_only=True,
        report_to="none",
        disable_tqdm=True,
    )


def train(folder: Path, reporter: Reporter) -> None:
    settings = json.loads((folder / "settings.json").read_text())
    set_seed(settings["seed"])
    tokenizer = AutoTokenizer.from_pretrained(settings["weights"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    examples, truncated = read_examples(
        folder / "examples.jsonl", tokenizer, settings["max_example_tokens"]
    )
    random.Random(settings["seed"]).shuffle(examples)
    held_out = min(MAX_HELD_OUT, len(examples) // 10) if len(examples) >= 50 else 0
    samples = [sample for example in examples[held_out:] for sample in example]
    halved = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    pad, checkpoints = DataCollatorForSeq2Seq(tokenizer), folder / "checkpoints"
    trainer = Trainer(
        model=load_model(settings, halved),
        args=arguments(settings, samples, halved, checkpoints),
        train_dataset=samples,
        eval_dataset=[s for example in examples[: held_out or MAX_HELD_OUT] for s in example],
        data_collator=lambda batch: pad([{k: v.tolist() for k, v in s.items()} for s in batch]),
        callbacks=[reporter],
    )
    if "loss_before" not in reporter.report:
        loss_before = finite(trainer.evaluate()["eval_loss"])
        reporter.write(held_out=held_out, truncated=truncated, loss_before=loss_before)
    whole = {int(mark.parent.name.split("-")[1]): mark for mark in checkpoints.glob("*/whole")}
    trainer.train(resume_from_checkpoint=str(whole[max(whole)].parent) if whole else None)
    loss_after = finite(trainer.evaluate()["eval_loss"])
    trainer.model.save_pretrained(folder / "adapter")
    for path in (folder / "adapter").iterdir():  # safetensors lets only its owner read.
        path.chmod(folder.stat().st_mode & 0o660)
    reporter.write(loss_after=loss_after)
    shutil.rmtree(checkpoints, ignore_errors=True)
    (folder / "examples.jsonl").unlink()


def main(folder: Path) -> None:
    os.umask(~folder.stat().st_mode & 0o777)  # The gateway, maybe another user, removes it all.
    reporter = Reporter(folder)
    if "loss_after" in reporter.report:
        return
    try:
        train(folder, reporter)
    except Exception as error:
        reporter.write(error=f"{type(error).__name__}: {error}"[:1000])
        raise


if __name__ == "__main__":
    main(Path(__file__).parent)
