import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


class Recording(transformers.Trainer):
    """Adds to the model's own loss, as many trainers do."""

    penalty = staticmethod(lambda step: 1.0)

    def compute_loss(self, model, *arguments, **options):
        result = super().compute_loss(model, *arguments, **options)
        if model.training:
            result = result + self.penalty(self.state.global_step)
            vars(self).setdefault("losses", []).append(result.item())
        return result


def build(folder, callback, **options):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (400, 8))]
    defaults = {"max_steps": 400, "save_strategy": "no", "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(
        str(folder),
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **{**defaults, **options},
    )
    model = transformers.GPT2LMHeadModel(config)
    return Recording(
        model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=[callback]
    )
